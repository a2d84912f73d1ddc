package manager_test

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

var (
	errDiskFull = errors.New("no space left on device")
	errRefused  = errors.New("connection refused")
)

// A flakyStore fails the kinds of write that are switched off.
type flakyStore struct {
	store.Memory
	noSave, noPending atomic.Bool
	// These are the times that Save and SavePending take.
	saveDelay, pendingDelay time.Duration
}

func (f *flakyStore) state() store.State { return testpki.Must(f.Load()) }

func (f *flakyStore) Save(entry store.Entry) error {
	if time.Sleep(f.saveDelay); f.noSave.Load() {
		return errDiskFull
	}
	return f.Memory.Save(entry)
}

func (f *flakyStore) SavePending(pending *store.Pending) error {
	if time.Sleep(f.pendingDelay); f.noPending.Load() {
		return errDiskFull
	}
	return f.Memory.SavePending(pending)
}

// A steppedClock is a wall clock that jumps while timers run on.
type steppedClock struct{ offset atomic.Int64 }

func (c *steppedClock) step(d time.Duration)            { c.offset.Add(int64(d)) }
func (c *steppedClock) Now() time.Time                  { return time.Now().Add(time.Duration(c.offset.Load())) }
func (c *steppedClock) Since(t time.Time) time.Duration { return c.Now().Sub(t) }
