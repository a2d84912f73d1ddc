package trust_test

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

func TestEveryWebhookGetsTheBundleInOneWrite(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		a := testpki.NewCA("a")
		right := slices.Concat([]byte("# ours\n"), a.Cert)
		c.install(hooks, right, nil, []byte("\n"), a.Cert[:200], slices.Concat(a.Cert, a.Key), slices.Concat([]byte("\ufeff"), a.Cert))
		c.publish("ca", a.Key, a.Cert)
		syncer, _ := start(t, c.toHooks("ca"))
		c.expect(t, 24*time.Hour, "a a a a a a")
		if slices.ContainsFunc(c.bundles(hooks), func(bundle []byte) bool { return !bytes.Equal(afterOwnMark(bundle), a.Cert) }) {
			t.Errorf("got %q", c.bundles(hooks))
		}
		if status := syncer.Status().Targets[0]; c.writes() != 1 || status.Changes != 1 || status.Err != nil {
			t.Errorf("%d writes: %+v", c.writes(), status)
		}
	})
}

func TestEachKindOfObjectTakesABundleOrSaysWhyNot(t *testing.T) {
	const crd, apiService = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/x", "/apis/apiregistration.k8s.io/v1/apiservices/x"
	mutating, service := strings.Replace(validating, "validating", "mutating", 1)+"x", doc{"name": "s"}
	for _, test := range []struct {
		target         trust.Target
		at             string
		object         doc
		field, refusal string
	}{
		{"mutatingwebhook:x", mutating, doc{"webhooks": []doc{{"clientConfig": doc{}}}}, "/webhooks/0/clientConfig", ""},
		{"mutatingwebhook:x", mutating, doc{}, "", "has no webhooks"},
		{"mutatingwebhook:y", mutating, doc{}, "", "MutatingWebhookConfiguration does not exist"},
		{"crd:x", crd, doc{"spec": doc{"conversion": doc{"strategy": "Webhook", "webhook": doc{"clientConfig": doc{}}}}}, "/spec/conversion/webhook/clientConfig", ""},
		{"crd:x", crd, doc{"spec": doc{"conversion": doc{"strategy": "None"}}}, "", "strategy is Webhook"},
		{"apiservice:x", apiService, doc{"spec": doc{"service": service}}, "/spec", ""},
		{"apiservice:x", apiService, doc{"spec": doc{}}, "", "is local"},
		{"apiservice:x", apiService, doc{"spec": doc{"service": service, "insecureSkipTLSVerify": true}}, "", "insecureSkipTLSVerify"},
	} {
		c, a := new(cluster), ca("a")
		c.publish("ca", a)
		c.put(test.at, test.object)
		config := c.toHooks("ca")
		config.Targets = []trust.Target{test.target}
		switch err := newSyncer(config).Once(t.Context()); {
		case test.refusal != "":
			wantError(t, err, test.refusal)
		case err != nil || !bytes.Equal(afterOwnMark(caBundle(c.get(test.at), test.field)), a):
			t.Errorf("%s did not get the bundle: %v", test.target, err)
		}
	}
}

func TestATargetThatDoesNotExistIsAwaited(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.publish("ca", ca("a"))
		var log testrun.Log
		config := c.toHooks("ca")
		config.Logger = log.Logger()
		start(t, config)
		for round := 1; round <= 2; round++ {
			time.Sleep(time.Hour)
			c.install(hooks, nil)
			c.expect(t, time.Second, "a")
			if reports := log.Count("does not exist yet"); reports != round {
				t.Fatalf("%d reports for %d absences", reports, round)
			}
			c.remove(hooks)
		}
	})
}

func TestAChangeBetweenReadAndWriteIsNotLost(t *testing.T) {
	c, x := new(cluster), ca("x")
	c.publish("ca", ca("a"))
	c.install(hooks, nil)
	upgrade := sync.OnceFunc(func() { c.install(hooks, x, nil) })
	c.setIntercept(func(r *http.Request) int {
		if r.Method == http.MethodPatch {
			upgrade()
		}
		return 0
	})
	if err := newSyncer(c.toHooks("ca")).Once(t.Context()); err != nil || c.holds(hooks) != "a+x a" {
		t.Errorf("the webhooks hold %q: %v", c.holds(hooks), err)
	}
}

func TestAnotherWriterIsMetWithBackOff(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.publish("ca", ca("a"))
		c.install(hooks, nil)
		syncer, _ := start(t, c.toHooks("ca"))
		for range 3000 {
			if time.Sleep(100 * time.Millisecond); c.holds(hooks) != "" {
				c.install(hooks, nil)
			}
		}
		if c.writes() < 10 || c.writes() > 25 {
			t.Errorf("%d writes in five minutes", c.writes())
		}
		wantError(t, syncer.Status().Targets[0].Err, "keeps undoing")
		c.publish("ca", ca("b"))
		c.expect(t, 0, "a+b")
		// Upgrades that are minutes apart are no fight.
		for range 10 {
			c.install(hooks, nil)
			c.expect(t, time.Second, "a+b")
			if err := syncer.Status().Targets[0].Err; err != nil {
				t.Fatal(err)
			}
			time.Sleep(3 * time.Minute)
		}
	})
}

func TestAFailingOrSilentTargetHoldsUpNoOther(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		var tries atomic.Int32
		c.setIntercept(func(r *http.Request) int {
			switch {
			case r.URL.Path == validating+"silent":
				<-r.Context().Done()
				return http.StatusGatewayTimeout
			case r.URL.Path == validating+"refused" && r.Method == http.MethodPatch:
				tries.Add(1)
				return http.StatusForbidden
			}
			return 0
		})
		config := c.toHooks("ca")
		config.Targets = slices.Insert(config.Targets, 0, "validatingwebhook:silent", "validatingwebhook:refused")
		c.publish("ca", ca("a"))
		for _, name := range []string{"silent", "refused", "hooks"} {
			c.install(validating+name, nil)
		}
		syncer, _ := start(t, config)
		c.expect(t, 0, "a")
		time.Sleep(5 * time.Minute)
		if status := syncer.Status().Targets; tries.Load() < 10 || tries.Load() > 20 || status[0].Err == nil || status[1].Failures != 1 {
			t.Errorf("%d tries in five minutes: %+v", tries.Load(), status)
		}
		c.setIntercept(nil)
		time.Sleep(time.Minute + time.Second)
		if got := c.holds(validating+"silent") + c.holds(validating+"refused"); got != "aa" {
			t.Errorf("after the faults they hold %q", got)
		}
	})
}

func TestATargetThatCannotBeWatchedIsStillRepaired(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.setIntercept(func(r *http.Request) int {
			if r.URL.Path+"/" == validating {
				return http.StatusForbidden
			}
			return 0
		})
		c.publish("ca", ca("a"))
		c.install(hooks, nil)
		start(t, c.toHooks("ca"))
		c.expect(t, time.Hour, "a")
		c.install(hooks, nil)
		c.expect(t, time.Minute, "a")
	})
}

func TestAReplacedTokenTakesEffect(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		var token atomic.Pointer[string]
		token.Store(new("expired"))
		c.setIntercept(func(r *http.Request) int {
			if r.Header.Get("Authorization") != "Bearer new" {
				return http.StatusUnauthorized
			}
			return 0
		})
		c.publish("ca", ca("a"))
		c.install(hooks, nil)
		config := c.toHooks("ca")
		config.Cluster = func() (*rest.Config, error) {
			config, err := c.config()
			config.BearerToken = *token.Load()
			return config, err
		}
		start(t, config)
		c.expect(t, time.Minute, "")
		token.Store(new("new"))
		c.expect(t, 31*time.Second, "a")
	})
}
