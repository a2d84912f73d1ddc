package jitter_test

import (
	"math"
	"testing"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

func TestDelayDoublesWithJitterUpToItsLimit(t *testing.T) {
	const s = time.Second
	api, refusal := jitter.APIBackoff(), jitter.RefusalBackoff()
	for _, test := range []struct {
		backoff     jitter.Backoff
		failures    int
		least, most time.Duration
	}{
		{api, 0, s, s * 5 / 4},
		{api, 1, s, s * 5 / 4},
		{api, 3, 5 * s / 2, 5 * s},
		{api, math.MaxInt, 15 * s, 30 * s},
		{refusal, 1, 10 * s, 10 * s * 5 / 4},
		{refusal, 100, 15 * time.Minute, 30 * time.Minute},
		{refusal.NearExpiry(day), 100, 15 * time.Minute, 30 * time.Minute},
		{refusal.NearExpiry(20 * time.Minute), 100, 150 * s, 5 * time.Minute},
		{refusal.NearExpiry(0), 100, 10 * s, 10 * s * 5 / 4},
		{refusal.NearExpiry(-day), 100, 15 * time.Minute, 30 * time.Minute},
		{refusal.NearExpiry(math.MinInt64), 100, 15 * time.Minute, 30 * time.Minute},
		{jitter.Backoff{Min: s}, 5, s, s},
		{jitter.Backoff{}, math.MaxInt, 0, 0},
	} {
		least, most := test.backoff.Delay(test.failures, 0), test.backoff.Delay(test.failures, 1)
		if least != test.least || most != test.most {
			t.Errorf("%+v after %d failures is %v to %v, want %v to %v", test.backoff, test.failures, least, most, test.least, test.most)
		}
	}
}
