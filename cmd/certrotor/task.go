package main

import (
	"context"
	"log/slog"
	"sync"

	"golang.org/x/sync/errgroup"
)

// A task works until ctx ends, and then returns nil.
type task func(ctx context.Context) error

// runTasks runs tasks side by side. The first error ends the others.
func runTasks(ctx context.Context, tasks ...task) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range tasks {
		group.Go(func() error { return run(ctx) })
	}
	return group.Wait()
}

// background runs a task until stop is called, and logs its error.
func background(ctx context.Context, log *slog.Logger, run task) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := run(ctx); err != nil {
			log.Error("a background task has failed", "error", err)
		}
	})
	return func() { cancel(); running.Wait() }
}
