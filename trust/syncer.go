package trust

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/latest"
)

// A Syncer keeps targets in step with sources. It is safe for concurrent use,
// and several may run against the same targets.
//
// It writes nothing until every source has been good once, since a part of the
// bundle would take CAs away from the targets.
type Syncer struct {
	inlets  []*inlet
	outlets []*outlet
	conn    *kube.Conn
	running atomic.Bool
	// merging guards the inlets' last bundles.
	merging sync.Mutex
	bundle  latest.Value[bundle]
}

// An inlet holds the last good content of one source.
type inlet struct {
	tracker
	source source
	last   *bundle
}

// New checks config. It opens no connection and writes nothing.
func New(config Config) (*Syncer, error) {
	b := builder{config: config, overlap: *cmp.Or(config.Overlap, new(DefaultOverlap))}
	switch {
	case len(config.Sources) == 0 || len(config.Targets) == 0:
		return nil, errors.New("trust: at least one source and one target are required")
	case b.overlap < 0:
		return nil, errors.New("the overlap is negative; use 0 to drop a CA at once")
	}
	s, log := new(Syncer), cmp.Or(config.Logger, slog.Default())
	for _, name := range distinct(config.Sources) {
		source, err := b.source(name)
		if err != nil {
			return nil, fmt.Errorf("source %s: %w", withoutUser(string(name)), err)
		}
		in := &inlet{source: source}
		in.start(log, "source", string(name))
		s.inlets = append(s.inlets, in)
	}
	for _, name := range distinct(config.Targets) {
		target, err := b.target(name)
		if err != nil {
			return nil, fmt.Errorf("target %s: %w", withoutUser(string(name)), err)
		}
		out := &outlet{target: target, changed: latest.NewWakeup()}
		out.start(log, "target", string(name))
		s.outlets = append(s.outlets, out)
	}
	s.conn = b.conn
	return s, nil
}

func distinct[T comparable](all []T) (some []T) {
	for _, one := range all {
		if !slices.Contains(some, one) {
			some = append(some, one)
		}
	}
	return some
}

// Run keeps the targets right until ctx ends, and then returns nil. Faults are
// logged, shown in [Syncer.Status] and tried again.
func (s *Syncer) Run(ctx context.Context) error {
	return s.alone(func() error {
		var running sync.WaitGroup
		for _, in := range s.inlets {
			running.Go(func() { s.follow(ctx, in) })
		}
		for _, out := range s.outlets {
			running.Go(func() { out.watch(ctx) })
			running.Go(func() { out.keep(ctx, &s.bundle) })
		}
		running.Wait()
		return nil
	})
}

func (s *Syncer) follow(ctx context.Context, in *inlet) {
	for next, err := range in.source(ctx) {
		switch newFault := s.take(in, next, err); {
		case newFault && in.last == nil:
			in.log.Error("waiting for the source; nothing is written until it is good", "error", err)
		case newFault:
			in.log.Warn("keeping the source's last good CAs", "error", err)
		}
	}
}

func (s *Syncer) alone(run func() error) error {
	if s.running.Swap(true) {
		return errors.New("trust: Run or Once is already running")
	}
	defer s.running.Store(false)
	if s.conn != nil {
		defer s.conn.CloseIdle()
	}
	return run()
}

// take handles one reading of a source, and reports whether err is a new fault.
func (s *Syncer) take(in *inlet, next *bundle, err error) (newFault bool) {
	s.merging.Lock()
	defer s.merging.Unlock()
	if err != nil || next.equal(in.last) {
		return in.record(false, err)
	}
	in.last = next
	in.log.Info("read the source", "cas", len(next.cas))
	var parts []*bundle
	for _, each := range s.inlets {
		parts = append(parts, each.last)
	}
	if !slices.Contains(parts, nil) {
		if merged := merge(parts); !merged.equal(s.bundle.Load()) {
			s.bundle.Store(merged)
		}
	}
	return in.record(true, nil)
}
