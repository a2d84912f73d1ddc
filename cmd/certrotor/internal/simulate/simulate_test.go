package simulate_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/jitter"
)

const day = simulate.Day

func standard() simulate.Scenario {
	return simulate.Scenario{Nodes: 6000, Lifetime: 30 * day, Window: jitter.DefaultWindow(), Generations: 1, Seed: 1}
}

func run(s simulate.Scenario) *simulate.Result { return testpki.Must(simulate.Run(s)) }

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

func TestAFleetThatJoinsTogetherRotatesEvenlyOverSixDays(t *testing.T) {
	var peaks []int
	for seed := range uint64(20) {
		s := standard()
		s.Seed = seed
		result := run(s)
		if g := result.Generations[0]; sum(result.Requests[21*24:27*24]) != 6000 || math.Round(g.PerHour) != 42 || g.BusiestHour != result.BusiestHour {
			t.Errorf("seed %d: %+v", seed, g)
		}
		peaks = append(peaks, result.BusiestHour)
	}
	if slices.Sort(peaks); peaks[2] < 60 || peaks[17] > 70 || peaks[0] == peaks[19] {
		t.Errorf("the busiest hours are %d, want most from 60 to 70", peaks)
	}
}

func TestARestartChangesNothing(t *testing.T) {
	s := standard()
	s.Generations = 3
	want := run(s)
	for _, s.RestartAt = range []time.Duration{time.Second, 21 * day, 24 * day, 50 * day} {
		if got := run(s); !slices.Equal(got.Requests, want.Requests) || !slices.Equal(got.Generations, want.Generations) {
			t.Errorf("a restart at %v changed %+v to %+v", s.RestartAt, want.Generations, got.Generations)
		}
	}
}

func TestAnOutageHoldsRotationsUntilItsEnd(t *testing.T) {
	for name, test := range map[string]struct {
		end    time.Duration
		expire bool
	}{"before expiry": {30*day - time.Hour, false}, "past expiry": {300 * day, true}} {
		t.Run(name, func(t *testing.T) {
			s := standard()
			held := sum(run(s).Requests[26*24:])
			s.OutageAt, s.OutageFor = 26*day, test.end-26*day
			result, end := run(s), test.end/time.Hour
			if sum(result.Requests[26*24:end]) != 0 || result.Requests[end] != held || result.BusiestMinute != held {
				t.Errorf("%d requests at the end, %d in a minute; want %d", result.Requests[end], result.BusiestMinute, held)
			}
			// The longest back-off is 15 to 30 s.
			if got, want := result.FailedTries[28*24], held*160; got < want-1 || got > want+1 {
				t.Errorf("%d failed tries in an hour, want %d", got, want)
			}
			if want := map[bool]int{true: held}[test.expire]; result.Expired != want {
				t.Errorf("%d certificates expire, want %d", result.Expired, want)
			}
		})
	}
}

func TestABurstAcrossTheHourCountsAsOne(t *testing.T) {
	s := standard()
	s.OutageFor = 28*day - 10*time.Second
	if result := run(s); slices.Max(result.Requests) == 6000 || result.BusiestHour != 6000 || result.BusiestMinute != 6000 {
		t.Errorf("%d in a whole hour, %d in the busiest hour and %d in the busiest minute", slices.Max(result.Requests), result.BusiestHour, result.BusiestMinute)
	}
}

// randomScenario has lifetimes from ten minutes to years, and events anywhere.
func randomScenario(seed uint64) simulate.Scenario {
	random := rand.New(rand.NewPCG(seed, 1))
	upTo := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	s := simulate.Scenario{Nodes: 1 + random.IntN(200), Lifetime: 10 * time.Minute << random.IntN(17), Generations: 1 + random.IntN(5), Seed: seed}
	s.Window.Threshold = 0.01 + 0.98*random.Float64()
	s.Window.Spread = min(s.Window.Threshold, 1-s.Window.Threshold) * 0.45 * float64(random.IntN(3))
	span := s.Lifetime * time.Duration(s.Generations)
	if random.IntN(2) == 0 {
		s.RestartAt = upTo(span)
	}
	if random.IntN(2) == 0 {
		s.OutageAt, s.OutageFor = upTo(span), upTo(min(span, 366*day))
	}
	return s
}

func TestEveryScenarioHasOneRequestForEachRotation(t *testing.T) {
	for seed := range uint64(200) {
		s := randomScenario(seed)
		result := run(s)
		during := result.FailedTries[s.OutageAt/time.Hour : (s.OutageAt+s.OutageFor)/time.Hour+1]
		switch {
		case sum(result.Requests) != s.Nodes*s.Generations || len(result.Generations) != s.Generations:
			t.Errorf("%+v: %d requests", s, sum(result.Requests))
		case sum(result.FailedTries) != sum(during) || slices.Min(during) < 0 || s.OutageFor == 0 && sum(during)+result.Expired > 0:
			t.Errorf("%+v: failures outside the outage", s)
		case result.BusiestHour < max(result.BusiestMinute, slices.Max(result.Requests)) || result.BusiestHour > 2*slices.Max(result.Requests):
			t.Errorf("%+v: %d in the busiest hour", s, result.BusiestHour)
		case !reflect.DeepEqual(result, run(s)):
			t.Errorf("%+v: a second run differs", s)
		}
	}
}

func TestABadScenarioIsRefused(t *testing.T) {
	type scenario = simulate.Scenario
	for want, edits := range map[string][]func(*scenario){
		"--nodes":       {func(s *scenario) { s.Nodes = 0 }, func(s *scenario) { s.Nodes = 100_001 }},
		"--generations": {func(s *scenario) { s.Generations = 0 }, func(s *scenario) { s.Generations = 101 }},
		"--lifetime":    {func(s *scenario) { s.Lifetime = 599 * time.Second }, func(s *scenario) { s.Lifetime, s.Generations = 1<<62, 4 }},
		"--restart-at":  {func(s *scenario) { s.RestartAt = -1 }, func(s *scenario) { s.RestartAt = 31 * day }},
		"--outage-at":   {func(s *scenario) { s.OutageAt = -1 }, func(s *scenario) { s.OutageAt = 31 * day }},
		"--outage-for":  {func(s *scenario) { s.OutageFor = -1 }, func(s *scenario) { s.OutageFor = 367 * day }},
		"threshold": {
			func(s *scenario) { s.Window = jitter.Window{} }, func(s *scenario) { s.Window.Threshold = 20 },
			func(s *scenario) { s.Window.Spread = 0.2 }, func(s *scenario) { s.Window.Spread = math.NaN() },
		},
	} {
		for _, edit := range edits {
			s := standard()
			edit(&s)
			if _, err := simulate.Run(s); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%+v: got %v, want an error about %s", s, err, want)
			}
		}
	}
}
