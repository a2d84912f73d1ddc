package agent_test

import (
	"context"
	"crypto/x509"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

// findings returns what the command status says of each entry.
func (h *host) findings() map[string]inspect.Finding {
	all := map[string]inspect.Finding{}
	for _, finding := range testpki.Must(inspect.Stores(h.path("pki"), time.Now())) {
		all[finding.Name] = finding
	}
	return all
}

// awaitFault wants one fault of an entry in the conditions, in the metrics and in the command status.
func (h *host) awaitFault(entry, kind, text string) {
	h.t.Helper()
	testrun.Await(h.t, kind+" to fail in each view", func() bool {
		isFault := func(c health.Condition) bool {
			return c.Type == kind && c.State == health.False && strings.Contains(c.Message, text)
		}
		finding := h.findings()[entry]
		return slices.ContainsFunc(h.Conditions(), isFault) && h.gauge("agent_condition", entry, kind) == 0 &&
			finding.Health != inspect.Valid && strings.Contains(strings.Join(finding.Problems, ""), text)
	})
}

func TestAHookThatIsStillRetriedIsAFault(t *testing.T) {
	h, db := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("db")
	db.Output = agent.Output{Commands: []string{"exit 7"}, HookRetries: new(1000)}
	h.start(h.config(db))
	h.awaitFault("db", health.HooksRun, "exit status 7")
	if h.gauge("delivery_healthy", "db") != 0 {
		t.Error("the delivery counts as healthy")
	}
}

func TestACANearItsEndIsNamed(t *testing.T) {
	const day = 24 * time.Hour
	for name, test := range map[string]struct {
		caStart, caEnd, leafEnd time.Duration
		named                   bool
	}{
		"it cuts the certificate short": {-day, 60 * day, 60 * day, true},
		"most of its life is over":      {-3000 * day, 60 * day, day, true},
		"it is short-lived by design":   {-day, 60 * day, day, false},
		"its end is years away":         {-day, 900 * day, 900 * day, false},
	} {
		t.Run(name, func(t *testing.T) {
			h, ca := newHost(t, fake.Config{Decide: fake.ApproveAll}), testpki.NewCA("ending", testpki.Valid(test.caStart, test.caEnd))
			leaf := ca.Leaf(func(c *x509.Certificate) {
				c.DNSNames, c.IPAddresses, c.Subject.CommonName, c.NotAfter = []string{"db.test"}, nil, "", ca.TLS.Leaf.NotAfter.Add(test.leafEnd-test.caEnd)
			})
			testfiles.Write(h.path("pki/db-current.pem"), leaf.Cert, leaf.Key)
			testfiles.Write(h.path("bundle"), h.cluster.CABundle(), ca.Cert)
			config := h.config(serving("db"))
			config.Node.CAFrom = []trust.Source{trust.Source("file:" + h.path("bundle"))}
			h.start(config)
			if test.named {
				h.awaitFault("db", health.IssuerValid, "CN=ending")
				h.awaitReady()
				return
			}
			testrun.Await(t, "all conditions to hold", func() bool { return h.Conditions().Err(health.Attention) == nil })
		})
	}
}

func TestARenewalThatGainsNoTimeNamesAnUnknownCA(t *testing.T) {
	var issued atomic.Int64
	end := time.Now().Add(48 * time.Hour)
	h := newHost(t, fake.Config{Decide: fake.ApproveAll, Edit: func(c *x509.Certificate) {
		c.NotBefore, c.NotAfter = c.NotBefore.Add(time.Duration(issued.Add(1))*time.Second), end
	}})
	h.start(h.config(serving("db")))
	h.awaitReady()
	testpki.Must(0, h.Renew("db"))
	h.awaitFault("db", health.IssuerValid, "no renewal lasts beyond")
}

// A stuckDisk stands in for a kubeconfig on a mount that hangs.
type stuckDisk struct {
	kubeconfig
	freed *chan struct{}
}

func (d stuckDisk) RESTConfig() (*rest.Config, error) {
	<-*d.freed
	return d.kubeconfig.RESTConfig()
}

func TestAnEntryThatHangsHoldsUpNeitherTheStartNorAnUpdateNorTheEnd(t *testing.T) {
	t.Parallel()
	h, stuck, freed := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("stuck"), make(chan struct{})
	stuck.Credentials, stuck.Dir = stuckDisk{kubeconfig(h.path("missing")), &freed}, h.path("mount")
	defer close(freed)
	stop := h.start(h.config(stuck, serving("db")))
	testpki.Must(0, h.Update(h.config(stuck, serving("db"), serving("added"))))
	testrun.Await(t, "the sound entries", func() bool { return h.gauge("agent_entry_ready", "db")+h.gauge("agent_entry_ready", "added") == 2 })
	wantError(t, h.Ready(), "stuck: its files have not answered")
	stop()
	if h.log.Count("the entry does not stop") != 1 {
		t.Error("the log does not name the entry")
	}
}

func TestStatusShowsEveryEntryOfAStoppedAgent(t *testing.T) {
	h, away, inSecret := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("away"), serving("secret")
	away.Dir, inSecret.Secret = h.path("elsewhere"), types.NamespacedName{Namespace: "a", Name: "b"}
	config := h.config(away, inSecret, serving("removed"))
	config.Trust = []agent.Trust{bundle(h.path("ca.crt"), h.path("bundle.crt")), bundle(h.path("ca.crt"), h.path("other.crt"))}
	testfiles.Write(h.path("ca.crt"), testpki.NewCA("ours").Cert)
	stop := h.start(config)
	testrun.Await(t, "the reports", func() bool {
		return h.Status()["secret"].Certificate != nil && h.findings()["away"].Health == inspect.Valid && h.findings()["trust-2"].Health == inspect.Valid
	})
	config.Trust = config.Trust[:1]
	testpki.Must(0, h.Update(config))
	testrun.Await(t, "the removed entry's report to go", func() bool { _, err := os.Stat(h.path("pki/.trust-2-status.json")); return err != nil })
	stop()
	for name, want := range map[string]inspect.Health{"away": inspect.Valid, "secret": inspect.Attention, "trust-1": inspect.Attention, "trust-2": ""} {
		if got := h.findings()[name]; got.Health != want {
			t.Errorf("%s is %q, want %q: %v", name, got.Health, want, got.Problems)
		}
	}
}

func TestOnceFailsAtOnceForWhatNothingRetries(t *testing.T) {
	h, db := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("db")
	db.Output = agent.Output{Commands: []string{"exit 7"}, HookRetries: new(0)}
	wantError(t, h.once(context.WithoutCancel(t.Context()), h.config(db)), "exit status 7")
}
