package trust_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

// A hookRig is a running Webhook with the targets "hooks" and "stuck".
type hookRig struct {
	*trust.Webhook
	cluster
	t   *testing.T
	dir string
	log testrun.Log
}

func newHookRig(t *testing.T, first, ca testpki.Pair, overlap time.Duration) *hookRig {
	t.Parallel()
	r := &hookRig{t: t, dir: t.TempDir()}
	r.install(hooks, nil, nil)
	r.install(validating+"stuck", nil)
	testfiles.MountTLS(r.dir, first, ca)
	r.Webhook = testpki.Must(trust.NewWebhook(trust.WebhookConfig{
		Dir: r.dir, Targets: []trust.Target{"validatingwebhook:hooks", "validatingwebhook:stuck"},
		Overlap: &overlap, Cluster: r.config, Logger: r.log.Logger(),
	}))
	if !r.serves(first) || r.Ready() == nil {
		t.Error("before Run, it should serve the pair and not be ready")
	}
	testrun.Start(t, r.Run)
	testrun.Await(t, "readiness", func() bool { return r.Ready() == nil })
	r.setIntercept(func(request *http.Request) int {
		if strings.HasSuffix(request.URL.Path, "stuck") {
			return http.StatusServiceUnavailable
		}
		return 0
	})
	return r
}

func (r *hookRig) serves(pair testpki.Pair) bool {
	return testpki.Must(r.GetCertificate(nil)).Leaf.Equal(pair.TLS.Leaf)
}

func (r *hookRig) await(pair testpki.Pair) {
	r.t.Helper()
	testrun.Await(r.t, "the next pair", func() bool { return r.serves(pair) })
}

func TestWebhookServesANewCAOnlyOnceEveryBundleHasIt(t *testing.T) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	intermediate := b.Intermediate("intermediate")
	old, skipped, next := a.Leaf(), b.Leaf(), intermediate.Leaf()
	next.Cert = append(next.Cert, intermediate.Cert...)
	r := newHookRig(t, old, a, time.Hour)
	for i, pair := range []testpki.Pair{skipped, next} {
		testfiles.MountTLS(r.dir, pair, b)
		testrun.Await(t, "the hold", func() bool { return r.log.Count("holding back") > i && r.holds(hooks) == "a+b a+b" })
	}
	time.Sleep(3 * time.Second)
	if !r.serves(old) || r.Ready() != nil {
		t.Fatalf("the old pair is gone, or: %v", r.Ready())
	}
	r.setIntercept(nil)
	r.await(next)
	if got := r.holds(validating + "stuck"); got != "a+b" || r.KeyPairStatus().Loads != 3 || r.Status().CAs != 1 {
		t.Errorf("the bundle holds %s: %+v", got, r.Status())
	}
}

func TestWebhookServesARenewalWithoutTheAPI(t *testing.T) {
	a := testpki.NewCA("a")
	r, next := newHookRig(t, a.Leaf(), a, time.Hour), a.Leaf()
	r.setIntercept(func(*http.Request) int { return http.StatusServiceUnavailable })
	testfiles.MountTLS(r.dir, next, a)
	r.await(next)
	if r.log.Count("holding back") > 0 {
		t.Error("it was held back")
	}
}

func TestWebhookGivesUpAnExpiringCertificate(t *testing.T) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	r, next := newHookRig(t, a.Leaf(testpki.Valid(-time.Hour, 12*time.Second)), a, time.Hour), b.Leaf()
	testfiles.MountTLS(r.dir, next, b)
	r.await(next)
	if got := r.holds(hooks); got != "a+b a+b" || r.log.Count("about to expire") != 1 {
		t.Errorf("it did not wait for the target that works, which holds %s", got)
	}
	wantError(t, r.Ready(), "validatingwebhook:stuck does not trust")
}

func TestWebhookGivesUpACertificateThatATargetHasDropped(t *testing.T) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	r, next := newHookRig(t, a.Leaf(), a, 0), b.Leaf()
	testfiles.MountTLS(r.dir, next, b)
	r.await(next)
	if got := r.holds(hooks); got != "b b" {
		t.Errorf("the bundle holds %s", got)
	}
}

func TestWebhookWaitsForItsFirstFiles(t *testing.T) {
	c, a, dir := new(cluster), testpki.NewCA("a"), t.TempDir()
	c.install(hooks, nil)
	config := trust.WebhookConfig{Targets: []trust.Target{"file:out"}, Cluster: c.config, Logger: new(testrun.Log).Logger()}
	_, err := trust.NewWebhook(config)
	wantError(t, err, "Dir is required")
	config.Dir = dir
	_, err = trust.NewWebhook(config)
	wantError(t, err, "has no caBundle")
	config.Targets[0] = "validatingwebhook:hooks"
	hook := testpki.Must(trust.NewWebhook(config))
	testrun.Start(t, hook.Run)
	wantError(t, hook.Ready(), "no key pair yet")
	testfiles.MountTLS(dir, a.Leaf(), a)
	testrun.Await(t, "readiness", func() bool { return hook.Ready() == nil })
}
