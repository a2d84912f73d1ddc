package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// keepMemoryLow suits a process on every node, with a live heap of about 1 MiB and
// bursts of work that are days apart. Go's default lets 4 MiB of garbage pile up.
func (d *daemon) keepMemoryLow(ctx context.Context) error {
	if os.Getenv("GOGC") != "" {
		return nil
	}
	for pause := time.Second; ; pause *= 2 {
		changed := d.agent.StatusChanged()
		if !wallclock.Sleep(ctx, time.Second) {
			return nil
		}
		debug.SetGCPercent(d.gcPercent)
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

// chooseGCPercent leaves a node's bootstrap its full speed for a second. With many
// certificates it acts at once, or what they keep would lie scattered over a large heap.
func (d *daemon) chooseGCPercent(config agent.Config) {
	d.gcPercent = 25
	if len(config.Certificates) > 2 && os.Getenv("GOGC") == "" {
		d.gcPercent = 10
		debug.SetGCPercent(d.gcPercent)
		runtime.GC()
	}
}
