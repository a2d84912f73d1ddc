package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

// runOnce runs the tasks until there is nothing left to do, or for timeout.
func (d *daemon) runOnce(parent context.Context, timeout time.Duration) error {
	ctx, stop := context.WithCancel(parent)
	defer stop()
	var blocking, doubt error
	err := runTasks(ctx, append(d.tasks, func(ctx context.Context) error {
		defer stop()
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		for {
			blocking, doubt = d.unfinished()
			if blocking == nil && d.delivery != nil {
				if finished, err := d.delivery.Finished(); err != nil {
					return err
				} else if !finished {
					blocking = errors.New("a hook has not succeeded yet")
				}
			}
			if blocking == nil && doubt == nil || !wallclock.Sleep(ctx, 10*time.Millisecond) {
				return nil
			}
		}
	})...)
	switch {
	case err != nil:
		return err
	case blocking != nil && parent.Err() != nil:
		return fmt.Errorf("stopped early: %w", blocking)
	case blocking != nil:
		return fmt.Errorf("gave up after %v: %w", timeout, blocking)
	case doubt != nil:
		d.log.Warn("the certificates are valid, but may be out of date", "why", doubt)
	}
	if d.stored != nil {
		return d.stored()
	}
	return nil
}

// unfinished says what --once still waits for. At the time limit a doubt is no
// failure: an API outage must not keep a program from starting with a valid certificate.
func (d *daemon) unfinished() (blocking, doubt error) {
	if d.confirmed != nil {
		doubt = d.confirmed()
	}
	blocking = d.ready()
	for _, c := range d.certificates {
		switch s := c.Manager.Status(); {
		case s.StoreErr != nil || s.Reason != "" && s.Reason != manager.Due && s.Reason != manager.Resumed:
			blocking = cmp.Or(blocking, fmt.Errorf("%s: %s", c.Files.Prefix, s))
		case s.State != manager.Idle:
			doubt = cmp.Or(doubt, fmt.Errorf("%s: %s", c.Files.Prefix, s))
		}
	}
	return blocking, doubt
}
