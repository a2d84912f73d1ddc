package retry_test

import (
	"slices"
	"testing"
	"testing/cryptotest"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
)

func TestASeedFixesDrawsThatCoverTheRange(t *testing.T) {
	draw := func() (draws []time.Duration) {
		cryptotest.SetGlobalRandom(t, 1)
		for range 1000 {
			draws = append(draws, retry.UpTo(time.Minute))
		}
		return draws
	}
	draws := draw()
	if !slices.Equal(draws, draw()) {
		t.Error("the same seed gave other draws")
	}
	if low, high := slices.Min(draws), slices.Max(draws); low < 0 || low > time.Second || high < 59*time.Second || high >= time.Minute {
		t.Errorf("draws from %v to %v", low, high)
	}
}
