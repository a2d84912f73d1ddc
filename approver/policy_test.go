package approver_test

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

const (
	notAllowed = "Denied NameNotAllowed"
	reserved   = "Denied ReservedName"
)

func TestDNSPatterns(t *testing.T) {
	for _, test := range []struct{ patterns, node, name, want string }{
		{"", "node-1", "node-1", approved},
		{"", "node-1", "NODE-1", approved},
		{"", "node-1", "node-1.", approved},
		{"", "node-1", "node-10", notAllowed},
		{"", "node-1", "a.node-1", notAllowed},
		{"", "node-1", "node-1.example.com", notAllowed},
		{"", "a.example.com", "a.example.com", approved},
		{"", "a.example.com", "a-example.com", notAllowed},
		{"", "a|b", "b", notAllowed},
		{"", "(", "b", notAllowed},
		{`{node}\.Nodes\.test`, "node-1", "node-1.nodes.TEST.", approved},
		{`{node}\.nodes\.test`, "node-1", "node-1", notAllowed},
		{`{node} {node}\.test`, "node-1", "node-1.test", approved},
		{`{node}|{node}\.test`, "node-1", "node-1.test", approved},
		{`{node}|{node}\.test`, "node-1", "node-1.evil", notAllowed},
		{`{node}|{node}\.test`, "node-1", "evil.node-1.test", notAllowed},
		{`^{node}$`, "node-1", "node-1", approved},
		{`{node}+`, "node-1", "node-11", notAllowed},
		{`{node}\.{node}`, "node-1", "node-1.node-1", approved},
		{`ip(-\d{1,3}){4}\.internal`, "node-1", "ip-10-0-0-1.internal", approved},
		{"", "kubernetes", "kubernetes", reserved},
		{".*", "node-1", "Kubernetes.", reserved},
		{".*", "node-1", "kubernetes.default", reserved},
		{".*", "node-1", "kubernetes.default.svc", reserved},
		{".*", "node-1", "KUBERNETES.default.svc.any.domain.", reserved},
		{".*", "node-1", "api.example.com", reserved},
		{"", "localhost", "localhost", reserved},
		{"", "localhost.localdomain", "localhost.localdomain", reserved},
		{".*", "node-1", "a.LOCALHOST.", reserved},
		{"", "x.default", "x.default", reserved},
		{"", "kube-dns.kube-system", "kube-dns.kube-system", reserved},
		{"", "x.default.svc", "x.default.svc", reserved},
		{"", "x.shop.svc.cluster.local", "x.shop.svc.cluster.local", reserved},
		{"", "0.x.shop.svc.corp.test", "0.x.shop.svc.corp.test", reserved},
		{"", "10-0-0-1.shop.pod.cluster.local", "10-0-0-1.shop.pod.cluster.local", reserved},
		{`{node}(\.a\.svc\.corp\.test)?`, "x.shop.svc", "x.shop.svc", reserved},
		{`{node}\.a\.svc\.corp\.test`, "node-1", "node-1.a.svc.corp.test", approved},
		{"", "node-1.cluster.local", "node-1.cluster.local", approved},
		{"", "svc.example.com", "svc.example.com", approved},
		{"", "kube-worker", "kube-worker", approved},
		{".*", "node-1", "kubernetes-worker", approved},
		{".*", "node-1", "kubernetes.example.com", approved},
	} {
		t.Run(test.patterns+" "+test.name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.config.AllowDNS = strings.Fields(test.patterns)
				s.config.Reserved = append(s.config.Reserved, "API.example.com.")
				s.SetAddresses(test.node, test.name)
				name := s.ask(test.node, test.name)
				s.start()
				s.want(name, test.want)
			})
		})
	}
}

func TestIPRanges(t *testing.T) {
	for _, test := range []struct{ cidr, listed, asked, want string }{
		{"10.0.0.0/24", "10.0.0.255", "10.0.0.255", approved},
		{"10.0.0.0/24", "10.0.1.0", "10.0.1.0", notAllowed},
		{"10.0.0.9/24", "10.0.0.1", "10.0.0.1", approved},
		{"10.0.0.0/24", "::ffff:10.0.0.1", "10.0.0.1", approved},
		{"::ffff:10.0.0.0/120", "10.0.0.1", "10.0.0.1", approved},
		{"::ffff:10.0.0.0/120", "10.0.1.1", "10.0.1.1", notAllowed},
		{"::/0", "::ffff:10.0.0.1", "::ffff:10.0.0.1", notAllowed},
		{"0.0.0.0/0", "fd00::1", "fd00::1", notAllowed},
		{"fd00::/64", "FD00:0:0::0001", "fd00::1", approved},
		{"0.0.0.0/0", "10.0.255.1", "10.0.255.1", reserved},
	} {
		t.Run(test.cidr+" "+test.listed, func(t *testing.T) {
			inScene(t, func(s *scene) {
				s.config.AllowCIDRs = prefixes(test.cidr)
				s.SetAddresses("node-1", test.listed)
				s.start()
				s.want(s.ask("node-1", test.asked), test.want)
			})
		})
	}
}

func TestOneForbiddenNameDeniesWhatWouldOtherwiseWait(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		name := s.ask("node-1", "node-1", "10.0.0.1", "192.0.2.1")
		s.want(name, notAllowed)
		if message := s.conditions(name)[0].Message; !strings.Contains(message, "192.0.2.1") || !strings.Contains(message, "--allow-cidr") {
			t.Errorf("the message %q names no culprit or no remedy", message)
		}
	})
}

func TestMaxLifetime(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.MaxLifetime = time.Hour
		s.config.MaxLifetimeExempt = `kubelet-\d`
		s.SetAddresses("node-1", "node-1")
		s.SetAddresses("kubelet-1", "kubelet-1")
		s.start()
		s.wantLog("a kubelet cannot", 1)
		for asked, want := range map[time.Duration]string{time.Hour: approved, time.Hour + time.Second: "Denied WrongLifetime"} {
			d := newDraft("node-1", "node-1")
			lifetime(asked)(d)
			s.want(d.file(s.Cluster), want)
		}
		s.want(s.ask("node-1", "node-1"), "Denied WrongLifetime")
		s.want(s.ask("kubelet-1", "kubelet-1"), approved)
		d := newDraft("kubelet-1", "kubelet-1")
		lifetime(2 * time.Hour)(d)
		s.want(d.file(s.Cluster), "Denied WrongLifetime")
	})
}

func TestAManagerAsksAgainWithTheLimitAndKeepsToIt(t *testing.T) {
	for _, asked := range []time.Duration{0, 48 * time.Hour} {
		inScene(t, func(s *scene) {
			s.config.MaxLifetime = 24 * time.Hour
			s.SetAddresses("node-1")
			s.Configure(fake.Config{})
			s.start()
			config := manager.Config{
				Spec:     csr.Spec{SignerName: certv1.KubeletServingSignerName, Lifetime: asked},
				Template: &csr.Template{Subject: newDraft("node-1").Subject, DNSNames: []string{"node-1"}},
				Client:   s.CSRsAs("system:node:node-1", "system:nodes"), Logger: slog.New(slog.DiscardHandler),
				Store: new(store.Memory),
			}
			// The second CSR waits for the Node's address, through a restart.
			stop := testrun.Start(s.t, testpki.Must(manager.New(config)).Run)
			pass(0)
			stop()
			m := testpki.Must(manager.New(config))
			testrun.Start(s.t, m.Run)
			s.SetAddresses("node-1", "node-1")
			for requests := 2; requests <= 3; requests++ {
				pass(0)
				if pair := m.Current(); pair == nil || time.Until(pair.Leaf.NotAfter) != 24*time.Hour || len(s.Requests()) != requests {
					t.Fatalf("asking for %v: %d CSRs, want %d, and %s", asked, len(s.Requests()), requests, m.Status())
				}
				m.Renew()
			}
		})
	}
}

func TestNewRefusesABadConfig(t *testing.T) {
	pattern := func(text string) func(*approver.Config) {
		return func(c *approver.Config) { c.AllowDNS = []string{"{node}", text} }
	}
	cluster := fake.New(fake.Config{})
	for _, test := range []struct {
		want string
		edit func(*approver.Config)
	}{
		{"Requests", func(c *approver.Config) { c.Requests = nil }},
		{"Nodes", func(c *approver.Config) { c.Nodes = nil }},
		{"Service IP", func(c *approver.Config) { c.Reserved = []string{"api.example.com"} }},
		{"AllowCIDRs", func(c *approver.Config) { c.AllowCIDRs = nil }},
		{"invalid prefix", func(c *approver.Config) { c.AllowCIDRs = []netip.Prefix{{}} }},
		{"10.0.0.0/8", func(c *approver.Config) { c.Reserved = []string{"10.0.0.0/8"} }},
		{"lifetime", func(c *approver.Config) { c.MaxLifetime = time.Minute }},
		{"lifetime", func(c *approver.Config) { c.MaxLifetime = -time.Hour }},
		{"exempt", func(c *approver.Config) { c.MaxLifetime, c.MaxLifetimeExempt = time.Hour, "(" }},
		{"empty", pattern("")},
		{"missing closing )", pattern("({node}")},
		{"repetition", pattern("*.example.com")},
		{"unexpected )", pattern("{node})|(.*")},
		{"missing closing )", pattern(`a\Q`)},
		{"cannot stand", pattern("[{node}]+")},
		{"cannot stand", pattern(`\{node}`)},
		{"cannot stand", pattern(`\Q{node}\E`)},
	} {
		config := approver.Config{
			Requests: cluster.CSRs(), Nodes: cluster.Nodes(), AllowCIDRs: prefixes("10.0.0.0/16"), Reserved: []string{"10.96.0.1"},
		}
		test.edit(&config)
		if _, err := approver.New(config); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want an error with %q", err, test.want)
		}
	}
}
