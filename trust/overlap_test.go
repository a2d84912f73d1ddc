package trust_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/certrotor/certrotor/internal/test/testrun"
)

func TestACAStaysForTheOverlapAcrossRestartsAndWipes(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.install(hooks, nil)
		c.publish("ca", ca("a"))
		_, stop := start(t, c.toHooks("ca"))
		c.expect(t, time.Minute, "a")
		b := ca("b")
		c.publish("ca", b)
		c.expect(t, 0, "a+b")
		c.expect(t, 20*time.Minute, "a+b")
		stop()
		start(t, c.toHooks("ca"))
		c.expect(t, 20*time.Minute, "a+b")
		if c.writes() != 2 {
			t.Errorf("%d writes, want none for the restart", c.writes())
		}
		c.install(hooks, nil, b)
		c.expect(t, time.Second, "a+b a+b")
		c.expect(t, 20*time.Minute-time.Second, "a+b a+b")
		c.expect(t, time.Second, "b b")
	})
}

// syncedEarlier leaves a webhook that came with the right CA, and has met one run.
func (c *cluster) syncedEarlier(t *testing.T, ca []byte) {
	c.install(hooks, ca)
	c.publish("ca", ca)
	if err := newSyncer(c.toHooks("ca")).Once(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func TestACAThatLeftDuringAStopGetsAWholeOverlap(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.syncedEarlier(t, ca("a"))
		c.publish("ca", ca("b"))
		start(t, c.toHooks("ca"))
		c.expect(t, time.Hour, "a+b")
		c.expect(t, time.Second, "b")
	})
}

func TestACAThatComesBackStartsItsOverlapAnew(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		a, b := ca("a"), ca("b")
		c.syncedEarlier(t, a)
		c.publish("ca", b)
		_, stop := start(t, c.toHooks("ca"))
		c.expect(t, 30*time.Minute, "a+b")
		c.publish("ca", a)
		c.expect(t, time.Minute, "a+b")
		stop()
		c.publish("ca", b)
		start(t, c.toHooks("ca"))
		c.expect(t, time.Hour, "a+b")
		c.expect(t, time.Second, "b")
	})
}

func TestNoOverlapDropsEvenACAThatAnEarlierRunKept(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.syncedEarlier(t, ca("a"))
		c.publish("ca", ca("b"))
		config := c.toHooks("ca")
		_, stop := start(t, config)
		c.expect(t, 0, "a+b")
		stop()
		config.Overlap = new(time.Duration(0))
		start(t, config)
		c.expect(t, 0, "b")
		c.publish("ca", ca("c"))
		c.expect(t, 0, "c")
	})
}

func TestAMarkFromTheFutureDoesNotKeepACAForEver(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		c.install(hooks, slices.Concat([]byte("# certrotor: left the source at 2999-01-01T00:00:00Z\n"), ca("a")))
		c.publish("ca", ca("b"))
		start(t, c.toHooks("ca"))
		c.expect(t, time.Hour+time.Second, "b")
	})
}

func TestACAThatWasNeverInTheSourcesNeitherGoesNorSpreads(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		var log testrun.Log
		c.install(hooks, ca("x"), ca("y"), nil)
		config := c.toHooks("ca")
		config.Logger, config.Overlap = log.Logger(), new(time.Duration(0))
		for _, name := range []string{"a", "b"} {
			c.publish("ca", ca(name))
			_, stop := start(t, config)
			c.expect(t, 24*time.Hour, name+"+x "+name+"+y "+name)
			stop()
		}
		if warnings := log.Count("keeping CAs that are not from the sources"); warnings != 2 {
			t.Errorf("%d warnings in two runs", warnings)
		}
		start(t, config)
		c.install(hooks, []byte("\n"))
		c.expect(t, time.Second, "b")
	})
}

func TestAnotherHostsWebhookIsLeftAlone(t *testing.T) {
	c, vendor := new(cluster), ca("vendor")
	c.publish("ca", ca("a"))
	install := func(ours []byte) {
		c.put(hooks, doc{"webhooks": []doc{
			{"clientConfig": doc{"url": "https://ours.test/", "caBundle": ours}}, {"clientConfig": doc{"url": "https://vendor.test/", "caBundle": vendor}},
		}})
	}
	install(nil)
	wantError(t, newSyncer(c.toHooks("ca")).Once(t.Context()), "Cg==")
	install([]byte("\n"))
	if err := newSyncer(c.toHooks("ca")).Once(t.Context()); err != nil || c.holds(hooks) != "a vendor" || !slices.Equal(c.bundles(hooks)[1], vendor) {
		t.Errorf("the webhooks hold %q: %v", c.holds(hooks), err)
	}
}

func TestAReplicaThatLagsDoesNotFight(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		a, b := ca("a"), ca("b")
		c.syncedEarlier(t, a)
		for _, mount := range []string{"quick", "slow"} {
			c.publish(mount, a)
			start(t, c.toHooks(mount))
		}
		c.expect(t, time.Minute, "a")
		c.publish("quick", b)
		c.expect(t, 10*time.Minute, "a+b")
		c.publish("slow", b)
		c.expect(t, time.Hour, "a+b")
		c.expect(t, time.Second, "b")
		if c.writes() > 1+4 {
			t.Errorf("%d writes for one rotation", c.writes()-1)
		}
	})
}

// Whatever two replicas see, and in whatever order: no CA of a current source
// is ever missing, and once they agree the bundle ends up as their source.
func TestReplicasConverge(t *testing.T) {
	cas := map[string][]byte{"a": ca("a"), "b": ca("b"), "c": ca("c")}
	rapid.Check(t, func(r *rapid.T) {
		type step struct {
			replica, action, ca string
			wait                time.Duration
		}
		steps := rapid.SliceOfN(rapid.Custom(func(r *rapid.T) step {
			return step{
				rapid.SampledFrom([]string{"one", "two"}).Draw(r, "replica"), rapid.SampledFrom([]string{"publish", "restart", "wipe"}).Draw(r, "action"),
				rapid.SampledFrom([]string{"a", "b", "c"}).Draw(r, "ca"), time.Duration(rapid.IntRange(1, 4).Draw(r, "minutes")) * time.Minute,
			}
		}), 1, 8).Draw(r, "steps")
		simulate(t, func(t *testing.T, c *cluster) {
			sees, stops := map[string]string{"one": "a", "two": "a"}, map[string]func(){}
			c.install(hooks, nil)
			for replica := range sees {
				c.publish(replica, cas["a"])
				_, stops[replica] = start(t, c.toHooks(replica))
			}
			for _, s := range steps {
				before := c.writes()
				switch s.action {
				case "publish":
					sees[s.replica] = s.ca
					c.publish(s.replica, cas[s.ca])
				case "restart":
					stops[s.replica]()
					_, stops[s.replica] = start(t, c.toHooks(s.replica))
				case "wipe":
					c.install(hooks, nil)
				}
				time.Sleep(s.wait)
				if held := c.holds(hooks); !strings.Contains(held, sees["one"]) || !strings.Contains(held, sees["two"]) || c.writes() > before+4 {
					t.Fatalf("%v: with sources %v it holds %s after %d writes", steps, sees, held, c.writes()-before)
				}
			}
			c.publish("two", cas[sees["one"]])
			c.expect(t, time.Hour+time.Minute, sees["one"])
			if !slices.Equal(afterOwnMark(c.bundles(hooks)[0]), cas[sees["one"]]) {
				t.Fatalf("%v: a mark is left", steps)
			}
		})
	})
}
