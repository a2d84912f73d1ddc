package manager_test

import (
	"flag"
	"maps"
	"slices"
	"testing"
	"testing/cryptotest"

	"pgregory.net/rapid"
)

// TestSimulation plays random histories of faults, and holds the Manager to the
// invariants in [invariants] and [world.check], and to recovery once the faults stop.
//
// The seed fixes the faults, the keys and the jitter, but not the order of goroutines.
// For more histories or other ones, pass -rapid.checks or -rapid.seed.
func TestSimulation(t *testing.T) {
	setDefaults(t, map[string]string{"rapid.seed": "1", "rapid.checks": "200", "rapid.nofailfile": "true"})
	all := events()
	kinds := rapid.SampledFrom(slices.Sorted(maps.Keys(all)))
	rapid.Check(t, func(history *rapid.T) {
		cryptotest.SetGlobalRandom(t, rapid.Uint64().Draw(history, "seed of keys and jitter"))
		rapid.SyncTest(history, func(t *rapid.T) {
			w := newWorld(t)
			defer w.close()
			for range rapid.IntRange(1, 4).Draw(t, "tens of events") * 10 {
				all[kinds.Draw(t, "event")](w)
				w.settle()
				w.pass(pause().Draw(t, "pause"))
				w.checkStore()
			}
			w.heal()
			w.checkRecovery()
		})
	})
}

// setDefaults sets the flags that the command line did not.
func setDefaults(t *testing.T, defaults map[string]string) {
	flag.Visit(func(given *flag.Flag) { delete(defaults, given.Name) })
	for name, value := range defaults {
		if err := flag.Set(name, value); err != nil {
			t.Fatal(err)
		}
	}
}
