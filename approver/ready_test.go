package approver_test

import (
	"context"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/approver"
)

// brokenWatches accepts each watch, and ends it at once with an event, or with none.
type brokenWatches struct {
	approver.NodeClient
	broken *atomic.Bool
	events []watch.Event
}

func (c brokenWatches) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if !c.broken.Load() {
		return c.NodeClient.Watch(ctx, options)
	}
	watcher := watch.NewRaceFreeFake()
	for _, event := range c.events {
		watcher.Action(event.Type, event.Object)
	}
	watcher.Stop()
	return watcher, nil
}

func TestNothingIsJudgedByAnOutdatedListOfNodes(t *testing.T) {
	gone := &metav1.Status{Status: metav1.StatusFailure, Code: http.StatusGone, Reason: metav1.StatusReasonExpired}
	for name, events := range map[string][]watch.Event{"a watch that closes at once": nil, "410": {{Type: watch.Error, Object: gone}}} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				nodes := brokenWatches{s.Nodes(), new(atomic.Bool), events}
				s.config.Nodes = nodes
				s.SetAddresses("node-1", "node-1", "10.0.0.1")
				a := s.start()
				pass(time.Minute)
				nodes.broken.Store(true)
				s.CloseWatches()
				pass(2 * time.Minute)
				s.SetAddresses("node-2", "10.0.0.1")
				contested, own := s.ask("node-1", "10.0.0.1"), s.ask("node-1", "node-1")
				for range 60 {
					pass(time.Second)
					s.want(contested, pending)
				}
				nodes.broken.Store(false)
				pass(time.Minute)
				s.want(contested, pending)
				s.want(own, approved)
				s.must(a.Status().Err)
			})
		})
	}
}

func TestAnApproverThatCannotWatchSaysSo(t *testing.T) {
	inScene(t, func(s *scene) {
		nodes := brokenWatches{s.Nodes(), new(atomic.Bool), nil}
		s.config.Nodes = nodes
		a := s.start()
		pass(time.Minute)
		s.CloseWatches()
		pass(0)
		s.must(a.Status().Err) // A watch that is renewed is routine.
		pass(time.Minute)
		nodes.broken.Store(true)
		s.CloseWatches()
		pass(2 * time.Minute)
		if a.Status().Err == nil {
			t.Error("ready without a watch of Nodes")
		}
	})
}

func TestAnAPIServerThatHangsIsNoticedWithinTenSeconds(t *testing.T) {
	inScene(t, func(s *scene) {
		var hangs atomic.Bool
		s.config.Ping = func(ctx context.Context) error {
			if hangs.Load() {
				<-ctx.Done()
			}
			return ctx.Err()
		}
		s.SetAddresses("node-1", "node-1")
		a := s.start()
		pass(time.Minute)
		s.must(a.Status().Err)
		hangs.Store(true)
		pass(10 * time.Second)
		if a.Status().Err == nil {
			t.Error("still ready")
		}
		name := s.ask("node-1", "node-1")
		pass(time.Minute)
		s.want(name, pending)
		s.wantLog("judging is paused", 1)
		hangs.Store(false)
		pass(6 * time.Second)
		s.want(name, approved)
	})
}
