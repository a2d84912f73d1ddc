package simulate_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
)

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"0": 0, "30d": 30 * day, "720h": 30 * day, "1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour, "90m": 90 * time.Minute,
	} {
		if got, err := simulate.ParseDuration(text); got != want || err != nil {
			t.Errorf("%q is %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "30", "d", "-1d", "-1h", "1d-1h", "1h2d", "1d1d", "1d2", "30 d", "30days", "1e3d", "106752d", "106751d24h"} {
		if got, err := simulate.ParseDuration(text); err == nil {
			t.Errorf("%q is %v, want an error", text, got)
		}
	}
}

func TestFormatDurationReadsBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		d := time.Duration(random.Int64N(math.MaxInt64) >> random.IntN(64))
		if got, err := simulate.ParseDuration(simulate.FormatDuration(d)); got != d || err != nil {
			t.Fatalf("%d ns as %q reads back as %d, %v", d, simulate.FormatDuration(d), got, err)
		}
	}
}
