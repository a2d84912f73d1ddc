package approver_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestStatusCountsWhatHappened(t *testing.T) {
	inScene(t, func(s *scene) {
		s.SetAddresses("node-1", "node-1")
		a := s.start()
		withdrawn := s.ask("node-2", "node-2")
		pass(time.Minute)
		oldest := time.Now()
		s.ask("node-1", "10.0.0.1")
		pass(time.Minute)
		s.ask("node-1", "10.0.0.2")
		s.ask("node-1", "node-1")
		s.ask("node-1", "node-2")
		s.must(s.Delete(withdrawn))
		pass(0)

		clear(a.Status().Denials)
		want := approver.Status{
			Nodes: 1, Pending: 2, OldestPending: oldest, Waiting: map[string]int{"NameNotInStatus": 2},
			Approvals: 1, Denials: map[string]uint64{"NameNotAllowed": 1}, Waits: map[string]uint64{"NameNotInStatus": 2, "NodeNotFound": 1},
			ClientApprovals: map[string]uint64{},
		}
		if diff := cmp.Diff(want, a.Status(),
			cmpopts.IgnoreMapEntries(func(_ string, n int) bool { return n == 0 }),
			cmpopts.IgnoreMapEntries(func(_ string, n uint64) bool { return n == 0 }),
		); diff != "" {
			t.Error(diff)
		}
	})
}

func TestARelistForgetsRequestsThatWentUnseen(t *testing.T) {
	inScene(t, func(s *scene) {
		name := s.ask("node-1", "node-1")
		a := s.start()
		s.fail("", errors.New("connection refused"))
		s.CloseWatches()
		pass(time.Minute)
		s.must(s.Delete(name))
		s.fail("", nil)
		pass(time.Minute)
		if status := a.Status(); status.Err != nil || status.Pending != 0 || !status.OldestPending.IsZero() {
			t.Errorf("the status is %+v", status)
		}
	})
}

func TestRunEndsAtOnceAndCanRunAgain(t *testing.T) {
	inScene(t, func(s *scene) {
		s.fail("update", fake.ErrSilence)
		s.config.Resolver = &zone{records: map[string]string{"node-1": "slow"}}
		s.SetAddresses("node-1", "node-1", "10.0.0.1")
		s.ask("node-1", "node-1")
		s.ask("node-1", "10.0.0.1")
		a := testpki.Must(approver.New(s.config))
		for range 2 {
			if a.Status().Err == nil {
				t.Error("ready, though it does not run")
			}
			ctx, cancel := context.WithCancel(s.t.Context())
			time.AfterFunc(time.Second, func() {
				if status := a.Status(); status.Err != nil || status.Pending != 2 || a.Run(ctx) == nil {
					t.Errorf("the status is %+v, or a second Run was let in", status)
				}
				cancel()
			})
			started := time.Now()
			if err := a.Run(ctx); err != nil || time.Since(started) != time.Second {
				t.Errorf("Run returned %v after %v", err, time.Since(started))
			}
		}
	})
}
