package main

import (
	"context"
	"os"
	"runtime/debug"
	"time"

	"github.com/certrotor/certrotor/internal/wallclock"
)

// keepMemoryLow suits a process on every node, with a live heap of about 1 MiB and
// bursts of work that are days apart. Go's default lets 4 MiB of garbage pile up.
func (d *daemon) keepMemoryLow(ctx context.Context) error {
	if os.Getenv("GOGC") != "" {
		return nil
	}
	for {
		changed := d.agent.StatusChanged()
		if !wallclock.Sleep(ctx, time.Second) {
			return nil
		}
		// Not before the first second, so that a bootstrap runs at full speed.
		debug.SetGCPercent(25)
		debug.FreeOSMemory()
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}
