package manager

import (
	"time"

	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/store"
)

// inspections tick only for files, which anything on the host can damage. A
// read of another kind of Store may have a cost.
func (l *loop) inspections() (ticks <-chan time.Time, stop func()) {
	if _, isFiles := l.config.Store.(*store.Files); isFiles {
		return l.clock.Ticker(wallclock.FilePoll)
	}
	return nil, func() {}
}

// inspectStore has the keeper write again what the store has lost. A sound
// certificate that someone else put there stays until the next rotation.
func (l *loop) inspectStore() {
	if l.keeper.err != nil {
		return
	}
	stored, err := l.config.Store.Load()
	if err != nil {
		return // The next write reports it.
	}
	if stored.Pending == nil && l.keeper.saved != nil {
		l.keeper.doubtful = true
	}
	if l.own != nil && (stored.Current == nil || stored.Damage != nil && !stored.Current.Pair.Leaf.Equal(l.own.Pair.Leaf)) {
		l.keeper.unsaved = &l.own.Entry
		l.report.lost(stored.Damage)
	}
}
