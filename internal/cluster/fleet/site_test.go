package fleet_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/trust"
)

const lifetime = 10 * time.Hour

// A site is a cluster, its hosts and its operator, on fake time.
type site struct {
	*testing.T
	*fake.Cluster
	server *fake.Server
	view   *fleet.View
	hosts  []*host
	source source

	mu      sync.Mutex
	patches map[string]int
}

// A source is the published CAs.
type source struct {
	latest.Value[[]byte]
	status latest.Value[trust.Status]
}

func (s *source) Bundle() []byte       { return *s.Load() }
func (s *source) Status() trust.Status { return *s.status.Load() }

type host struct {
	site      *site
	name, dir string
	silent    bool
	noServing bool
	others    map[string]*manager.Manager
	// conditions are the agent's, and drafts counts how often they were asked for.
	conditions latest.Value[health.Conditions]
	drafts     atomic.Int32
	member     *fleet.Member
	stop       func()
}

func onSite(t *testing.T, size int, test func(s *site)) {
	synctest.Test(t, func(t *testing.T) {
		s := &site{T: t, Cluster: fake.New(fake.Config{}), patches: map[string]int{}}
		s.configure(fake.Config{Decide: fake.ApproveAll})
		s.server = s.Serve(nil)
		t.Cleanup(s.server.Close)
		s.source.status.Store(new(trust.Status))
		s.source.Store(new(s.CABundle()))
		config := testpki.Must(clientcmd.RESTConfigFromKubeConfig(s.server.AdminKubeconfig()))
		config.Dial, config.Insecure, config.CAData = s.server.Dial, true, nil
		s.view = testpki.Must(fleet.NewView(func() (*rest.Config, error) { return config, nil }, ""))
		testrun.Start(t, func(ctx context.Context) error { s.view.Follow(ctx, func() bool { return true }); return nil })
		for range size {
			s.addHost().boot()
		}
		s.pass(time.Minute)
		test(s)
	})
}

func (s *site) configure(config fake.Config) {
	fault := config.Fault
	config.Lifetime, config.Fault = lifetime, func(call fake.Call) error {
		s.mu.Lock()
		if call.Verb == "patch" {
			s.patches[strings.TrimPrefix(call.User, "system:node:")]++
		}
		s.mu.Unlock()
		if fault == nil {
			return nil
		}
		return fault(call)
	}
	s.Configure(config)
}

func (s *site) addHost() *host {
	h := &host{site: s, name: fmt.Sprintf("n%02d", len(s.hosts)), dir: s.TempDir(), stop: func() {}}
	s.hosts = append(s.hosts, h)
	s.SetAddresses(h.name, h.name)
	testfiles.Write(filepath.Join(h.dir, "bootstrap"), s.server.BootstrapKubeconfig())
	return h
}

func (h *host) boot() {
	h.stop()
	log := slog.New(slog.DiscardHandler)
	n := testpki.Must(node.New(node.Config{
		Name: h.name, Dir: h.dir, Kubeconfig: filepath.Join(h.dir, "kubeconfig"), BootstrapKubeconfig: filepath.Join(h.dir, "bootstrap"),
		NoServing: h.noServing, FollowCAs: true, Dial: h.site.server.Dial, Logger: log,
	}))
	h.member = fleet.NewMember(fleet.MemberConfig{
		Node: n, Dir: h.dir, Report: !h.silent, CAs: &h.site.source, Logger: log,
		Others: func() map[string]*manager.Manager { return h.others }, OthersChanged: h.conditions.Changed,
		Conditions: func() health.Conditions {
			h.drafts.Add(1)
			_ = h.member.Unfinished() // The agent's conditions include this.
			return *cmp.Or(h.conditions.Load(), new(health.Conditions))
		},
	})
	stopNode, stopMember := testrun.Start(h.site.T, n.Run), testrun.Start(h.site.T, h.member.Run)
	h.stop = func() { stopMember(); stopNode() }
	synctest.Wait()
}

func (h *host) setConditions(conditions ...health.Condition) {
	h.conditions.Store(new(health.Conditions(conditions)))
	h.site.pass(time.Minute)
}

func (h *host) writeKubeletFile(prefix string, pair testpki.Pair) {
	testfiles.Write(filepath.Join(h.dir, prefix+"-current.pem"), slices.Concat(pair.Cert, pair.Key))
}

// takeWrites returns the number of the host's reports since the last time.
func (h *host) takeWrites() int {
	h.site.mu.Lock()
	defer h.site.mu.Unlock()
	defer delete(h.site.patches, h.name)
	return h.site.patches[h.name]
}

func (s *site) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (s *site) publish(bundle []byte) {
	s.source.Store(&bundle)
	s.pass(5 * time.Second)
}

// switchCA publishes a new CA, and moves the signer to it.
func (s *site) switchCA() fleet.CAs {
	next := s.AddCA()
	s.publish(s.CABundle())
	s.SwitchCA()
	return cas(next)
}

func cas(bundle []byte) fleet.CAs { return testpki.Must(pemfile.ParseBundle(bundle)).Certificates }

func (s *site) annotate(name, key, value string) {
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, key, value)
	testpki.Must(s.Nodes().Patch(s.Context(), name, types.MergePatchType, patch, metav1.PatchOptions{}))
	synctest.Wait()
}

func (s *site) judge(gates fleet.Gates) []fleet.Finding {
	if err := s.view.ReadCSRs(s.Context()); err != nil {
		s.Fatal(err)
	}
	return fleet.Judge(testpki.Must(s.view.Nodes()), gates, time.Now())
}

// wantWorst checks the first finding.
func (s *site) wantWorst(state fleet.State, why string) fleet.Finding {
	s.Helper()
	f := s.judge(fleet.Gates{})[0]
	if f.State != state || !strings.Contains(strings.Join(f.Why, "; "), why) {
		s.Errorf("%s is %s because %q, want %s because %q", f.Name, f.State, f.Why, state, why)
	}
	return f
}

func (s *site) wantUnmet(gates fleet.Gates, want int) {
	s.Helper()
	if findings := s.judge(gates); fleet.Count(findings).Unmet != want {
		s.Errorf("%d nodes fail the gate, want %d; the first says %q", fleet.Count(findings).Unmet, want, findings[0].Unmet)
	}
}

// wantShut checks why the first finding fails the gates.
func (s *site) wantShut(gates fleet.Gates, why string) {
	s.Helper()
	if unmet := s.judge(gates)[0].Unmet; !strings.Contains(strings.Join(unmet, "; "), why) {
		s.Errorf("the gate is shut because %q, want %q", unmet, why)
	}
}

func (s *site) wantRequests(want int) {
	s.Helper()
	if got := len(s.Requests()); got != want {
		s.Errorf("%d requests, want %d", got, want)
	}
}

// renew returns a summary: the outcomes, the number of nodes not asked, and the error.
func (s *site) renew(ctx context.Context, unless fleet.CAs) string {
	plan := testpki.Must(fleet.NewPlan(testpki.Must(s.view.Nodes()), unless, time.Now()))
	outcomes := map[fleet.Outcome]int{}
	left, err := s.view.Renew(ctx, plan, fleet.RolloutLimits{Rate: 1, Timeout: time.Minute}, func(r fleet.Result) { outcomes[r.Outcome]++ })
	return fmt.Sprint(outcomes, len(left), err)
}

func (s *site) wantRenew(unless fleet.CAs, want string) {
	s.Helper()
	if got := s.renew(s.Context(), unless); !strings.HasPrefix(got, want) {
		s.Errorf("got %s, want %s", got, want)
	}
}
