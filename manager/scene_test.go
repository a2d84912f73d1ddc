package manager_test

import (
	"crypto/tls"
	"crypto/x509/pkix"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
)

const (
	day      = 24 * time.Hour
	lifetime = 30 * day
)

func serving() csr.Spec { return csr.Spec{SignerName: certv1.KubeletServingSignerName} }

func hosts(names ...string) csr.Template {
	return csr.Template{Subject: pkix.Name{CommonName: "system:node:node-1", Organization: []string{"system:nodes"}}, DNSNames: names}
}

// A scene is a Manager that wants a.test, and a cluster that signs at once for 30 days.
type scene struct {
	*manager.Manager
	t       *testing.T
	cluster *fake.Cluster
	config  manager.Config
	disk    flakyStore
	log     testrun.Log
	stop    func()

	mu    sync.Mutex
	calls []time.Time
}

// inScene runs test on fake time. The Manager runs from the first call of start.
func inScene(t *testing.T, test func(*scene)) {
	synctest.Test(t, func(t *testing.T) {
		s := &scene{t: t, cluster: fake.New(fake.Config{}), stop: func() {}}
		s.config = manager.Config{Spec: serving(), Template: new(hosts("a.test")), Client: s.cluster.CSRs(), Store: &s.disk, Logger: s.log.Logger(), PollInterval: day}
		s.set(nil)
		test(s)
	})
}

// set makes the cluster a healthy one, but for what change does.
func (s *scene) set(change func(*fake.Config)) {
	config := fake.Config{Decide: fake.ApproveAll, Lifetime: lifetime, Fault: func(fake.Call) error { return nil }}
	if change != nil {
		change(&config)
	}
	fault := config.Fault
	config.Fault = func(call fake.Call) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		// Fake time stands still in a hot loop, so the test would never end.
		if s.calls = append(s.calls, time.Now()); len(s.calls) > 500 && s.calls[len(s.calls)-500].Equal(time.Now()) {
			s.t.Error("500 API calls without a pause")
			return fake.ErrSilence
		}
		return fault(call)
	}
	s.cluster.Configure(config)
}

func manually(c *fake.Config) { c.Decide = nil }
func denying(c *fake.Config)  { c.Decide = fake.DenyAll }

func failing(err error) func(*fake.Config) {
	return func(c *fake.Config) { c.Fault = func(fake.Call) error { return err } }
}

// start runs a new Manager in place of any earlier one.
func (s *scene) start() {
	s.stop()
	s.Manager = testpki.Must(manager.New(s.config))
	s.stop = testrun.Start(s.t, s.Run)
	synctest.Wait()
}

// ask changes the template, also for later starts.
func (s *scene) ask(names ...string) {
	s.config.Template = new(hosts(names...))
	s.must(s.SetTemplate(*s.config.Template))
}

func (s *scene) renew() {
	s.Renew()
	synctest.Wait()
}

func (s *scene) approve() { s.must(s.cluster.Approve(s.Status().Request)) }

// must also lets the Manager react.
func (s *scene) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
	synctest.Wait()
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (s *scene) callTimes() []time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.calls)
}

func (s *scene) wantServed(names ...string) *tls.Certificate {
	s.t.Helper()
	current := s.Current()
	if current == nil {
		s.t.Fatalf("nothing is served: %s", s.Status())
	}
	if !slices.Equal(current.Leaf.DNSNames, names) {
		s.t.Fatalf("serving %v, want %v: %s", current.Leaf.DNSNames, names, s.Status())
	}
	return current
}

func (s *scene) wantCurrent(want *tls.Certificate) {
	s.t.Helper()
	if got := s.Current(); (got == nil) != (want == nil) || got != nil && !got.Leaf.Equal(want.Leaf) {
		s.t.Fatalf("not the certificate expected: %s", s.Status())
	}
}

func (s *scene) wantRequests(want int) { s.t.Helper(); s.wantRequestsBetween(want, want) }

func (s *scene) wantRequestsBetween(least, most int) {
	s.t.Helper()
	if got := len(s.cluster.Requests()); got < least || got > most {
		s.t.Fatalf("%d requests, want %d to %d: %s", got, least, most, s.Status())
	}
}

func (s *scene) wantState(state manager.State, reason manager.Reason) {
	s.t.Helper()
	if got := s.Status(); got.State != state || got.Reason != reason {
		s.t.Fatalf("the state is %q for reason %q, want %q for %q: %s", got.State, got.Reason, state, reason, got)
	}
}

// wantCause checks both the status and the log.
func (s *scene) wantCause(text string) {
	s.t.Helper()
	if status := s.Status().String(); !strings.Contains(status, text) || s.log.Count(text) == 0 {
		s.t.Fatalf("want %q in the log, where it is %d times, and in the status: %s", text, s.log.Count(text), status)
	}
}

func (s *scene) wantAllWell() {
	s.t.Helper()
	if got := s.Status(); got.State != manager.Idle || got.Err != nil || got.StoreErr != nil || got.Request != "" {
		s.t.Fatalf("the status is %s, with request %q", got, got.Request)
	}
	if stored := s.disk.state(); stored.Pending != nil || stored.Current == nil || stored.Current.Pair != s.Current() {
		s.t.Fatal("the store does not hold just the current certificate")
	}
}
