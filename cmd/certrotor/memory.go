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
	// A node's bootstrap runs at full speed for a second. With more certificates, the heap would stay spread out.
	gcPercent := 25
	if len(d.agent.Status()) > 2 {
		gcPercent = 10
		debug.SetGCPercent(gcPercent)
	}
	for pause := time.Second; ; pause *= 2 {
		changed := d.agent.StatusChanged()
		if !wallclock.Sleep(ctx, time.Second) {
			return nil
		}
		debug.SetGCPercent(gcPercent)
		debug.FreeOSMemory()
		// Work trails a change, and a stack shrinks only by half at a time.
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		case <-changed:
			pause = time.Second / 2
		}
	}
}
