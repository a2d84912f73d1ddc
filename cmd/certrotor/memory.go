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
	const gcPercent = 25
	// A node's bootstrap runs at full speed for a second. With more certificates, the heap would stay spread out.
	if len(d.agent.Status()) > 2 {
		debug.SetGCPercent(gcPercent)
	}
	for {
		changed := d.agent.StatusChanged()
		if !wallclock.Sleep(ctx, time.Second) {
			return nil
		}
		debug.SetGCPercent(gcPercent)
		debug.FreeOSMemory()
		select {
		case <-ctx.Done():
		case <-changed:
		}
	}
}
