package trust

import (
	"bytes"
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
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// A Syncer keeps targets in step with sources. It is safe for concurrent use,
// and several may run against the same targets.
//
// It writes nothing until every source has been good once, since a part of the
// bundle would take CAs away from the targets.
type Syncer struct {
	sources       []*sourceLoop
	targets       []*targetLoop
	conn          *kube.Conn
	running       atomic.Bool
	bundle        latest.Value[bundle.Bundle]
	statusChanged latest.Signal
	// merging guards the sources' last bundles, and mergeFault.
	merging    sync.Mutex
	mergeFault retry.Fault
	log        *slog.Logger
}

// New checks config. It opens no connection and writes nothing.
func New(config Config) (*Syncer, error) {
	b := builder{config: config, overlap: *cmp.Or(config.Overlap, new(DefaultOverlap))}
	switch {
	case len(config.Sources) == 0:
		return nil, errors.New("trust: at least one source is required")
	case b.overlap < 0:
		return nil, errors.New("the overlap is negative; use 0 to drop a CA at once")
	}
	s := &Syncer{log: cmp.Or(config.Logger, slog.Default())}
	for _, name := range distinct(config.Sources) {
		source, err := b.source(name)
		if err != nil {
			return nil, fmt.Errorf("source %s: %w", withoutUser(string(name)), err)
		}
		in := &sourceLoop{source: source}
		in.start(s, "source", string(name))
		if keepsRetiredCAs(name) {
			in.log.Warn("this ConfigMap keeps a retired CA until it expires; to withdraw one, use a source of your own")
		}
		s.sources = append(s.sources, in)
	}
	for _, name := range distinct(config.Targets) {
		target, err := b.target(name, s.log.With("target", string(name)))
		if err != nil {
			return nil, fmt.Errorf("target %s: %w", withoutUser(string(name)), err)
		}
		out := &targetLoop{target: target, changed: latest.NewWakeup()}
		out.start(s, "target", string(name))
		s.targets = append(s.targets, out)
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
	return s.exclusively(func() error {
		var running sync.WaitGroup
		for _, in := range s.sources {
			running.Go(func() { s.follow(ctx, in) })
		}
		for _, out := range s.targets {
			running.Go(func() { out.watch(ctx) })
			running.Go(func() { out.run(ctx, &s.bundle) })
		}
		running.Wait()
		return nil
	})
}

// Bundle returns the merged CAs as PEM that Go's own reader takes whole. It is
// nil until every source has been good once.
func (s *Syncer) Bundle() []byte {
	if b := s.bundle.Load(); b != nil {
		return bytes.Clone(b.Text)
	}
	return nil
}

// Changed returns a channel that is closed at the bundle's next change. Call it
// before [Syncer.Bundle] to miss nothing.
func (s *Syncer) Changed() <-chan struct{} { return s.bundle.Changed() }

func (s *Syncer) exclusively(run func() error) error {
	if !s.running.CompareAndSwap(false, true) {
		return errors.New("trust: Run or Once is already running")
	}
	defer s.running.Store(false)
	if s.conn != nil {
		defer s.conn.CloseIdle()
	}
	return run()
}

// Once reads each source and syncs each target a single time, and returns every
// fault. If a source is of no use, it writes nothing. A CA in its overlap goes
// with the first run after the overlap has ended.
func (s *Syncer) Once(ctx context.Context) error {
	return s.exclusively(func() error {
		var running sync.WaitGroup
		for _, in := range s.sources {
			running.Go(func() {
				for next, err := range in.source(ctx) {
					_ = s.take(in, next, err)
					break
				}
			})
		}
		running.Wait()
		if err := cmp.Or(ctx.Err(), faults(s.Status().Sources)); err != nil {
			return err
		}
		for _, out := range s.targets {
			running.Go(func() {
				result, err := out.sync(ctx, s.bundle.Load())
				out.record(result.Wrote, err)
			})
		}
		running.Wait()
		return faults(s.Status().Targets)
	})
}
