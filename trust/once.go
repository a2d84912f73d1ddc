package trust

import (
	"cmp"
	"context"
	"sync"
)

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
