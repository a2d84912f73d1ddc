package agent

import (
	"context"
	"time"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// takeRenewalOrders serves the command renew in the Agent's Dir until ctx ends.
// One watcher serves all certificates there, since a user may have only 128 on Linux.
func (a *Agent) takeRenewalOrders(ctx context.Context) {
	for ctx.Err() == nil {
		watchCtx, stop := context.WithCancel(ctx)
		updated := a.entries.Changed()
		go func() {
			select {
			case <-updated:
				stop()
			case <-watchCtx.Done():
			}
		}()
		for range filewatch.Wakeups(watchCtx, filewatch.DefaultPoll, a.orderPaths()...) {
			for c := range a.certificates() {
				if c.files.Dir == a.dir {
					control.TakeOrder(c.files, c.manager.Renew)
				}
			}
		}
		stop()
	}
}

// orderPaths covers the certificates that are open now. The poll finds the orders for the others.
func (a *Agent) orderPaths() (paths []string) {
	for c := range a.certificates() {
		if c.files.Dir == a.dir && a.dir != "" {
			paths = append(paths, control.OrderPath(c.files))
		}
	}
	return paths
}

// pollOrders is for a certificate in another folder, which may be on a mount that hangs.
func (c *certificate) pollOrders(ctx context.Context) error {
	for ctx.Err() == nil {
		control.TakeOrder(c.files, c.manager.Renew)
		wallclock.Sleep(ctx, time.Second)
	}
	return nil
}
