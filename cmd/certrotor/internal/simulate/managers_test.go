package simulate_test

import (
	"context"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// play runs a scenario that has a restart with real managers, and counts by the
// hour what the API sees of them after the join.
func play(t *testing.T, s simulate.Scenario, hours int) (requests, failedTries []int) {
	requests, failedTries = make([]int, hours), make([]int, hours)
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		join := time.Now()
		cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Lifetime: s.Lifetime, Fault: func(call fake.Call) error {
			mu.Lock()
			defer mu.Unlock()
			switch at := time.Since(join); {
			case s.OutageAt <= at && at < s.OutageAt+s.OutageFor:
				failedTries[at/time.Hour]++
				return errors.New("connection refused")
			case call.Verb == "create" && at > 0:
				requests[at/time.Hour]++
			}
			return nil
		}})
		stores := make([]store.Memory, s.Nodes)
		for _, stop := range []time.Duration{s.RestartAt, time.Duration(hours)*time.Hour - 1} {
			ctx, cancel := context.WithDeadline(t.Context(), join.Add(stop))
			var running sync.WaitGroup
			for i := range stores {
				m := testpki.Must(manager.New(manager.Config{
					Spec:     csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName},
					Template: &csr.Template{Subject: pkix.Name{CommonName: fmt.Sprint("node-", i)}},
					Window:   s.Window, Client: cluster.CSRs(), Store: &stores[i], PollInterval: 365 * simulate.Day, Logger: slog.New(slog.DiscardHandler),
				}))
				running.Go(func() {
					if err := m.Run(ctx); err != nil {
						t.Error(err)
					}
				})
			}
			running.Wait()
			cancel()
		}
	})
	return requests, failedTries
}

func TestTheModelAgreesWith6000Managers(t *testing.T) {
	s := standard()
	s.Generations, s.RestartAt = 2, 24*day
	// The third generation cannot start before day 63.
	requests, _ := play(t, s, 60*24)
	if first, second := sum(requests[21*24:27*24]), sum(requests[42*24:54*24]); first != s.Nodes || second != s.Nodes || sum(requests) != 2*s.Nodes {
		t.Errorf("%d requests, of which %d on days 21 to 27 and %d on days 42 to 54", sum(requests), first, second)
	}

	// Real certificates have other hashes than the model's. So the managers are held to the
	// mean of ten fleets, within bounds that chance breaks less than once in a million runs.
	const fleets = 10
	s.Nodes *= fleets
	model, lead := run(s).Requests, 0.0
	for hour, count := range model {
		want := float64(count) / fleets
		lead += float64(requests[hour]) - want
		if math.Abs(float64(requests[hour])-want) > 10+7*math.Sqrt(want) || math.Abs(lead) > 250 {
			t.Fatalf("hour %d has %d requests, want about %.0f; the managers are %.0f ahead in all", hour, requests[hour], want, lead)
		}
	}
}

func TestTheModelAgreesWithManagersInAnOutage(t *testing.T) {
	s := standard()
	s.Nodes, s.Window.Spread = 40, 0
	s.OutageAt, s.OutageFor, s.RestartAt = 23*day, day+270*time.Minute, 24*day+150*time.Minute
	model := run(s)
	requests, failedTries := play(t, s, len(model.Requests))
	for hour, want := range model.FailedTries {
		// The tolerance is half of what the quick tries after a start add.
		if got := failedTries[hour]; requests[hour] != model.Requests[hour] || got < want-2*s.Nodes || got > want+2*s.Nodes {
			t.Errorf("hour %d has %d requests and %d failed tries, want %d and about %d", hour, requests[hour], got, model.Requests[hour], want)
		}
	}
}
