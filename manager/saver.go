package manager

import (
	"cmp"
	"fmt"
	"time"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/store"
)

// A keeper brings the store up to date, and retries what it refuses.
type keeper struct {
	store Store
	// unsaved is a certificate that the store does not have yet.
	unsaved *store.Entry
	// saved is the pending request in the store, unless doubtful is set.
	saved    *store.Pending
	doubtful bool
	// tried is the pending request of the latest flush: a new one does not wait for a retry.
	tried *store.Pending

	err      error
	failures int
	retryAt  time.Time
}

// keep saves a new certificate. Like flush, it returns the store's error, the same one until the next try.
func (k *keeper) keep(entry store.Entry, now time.Time) error {
	k.unsaved = &entry
	return k.settle(k.saveEntry(), now)
}

// flush saves what is unsaved, and makes pending the store's pending request.
func (k *keeper) flush(pending *store.Pending, now time.Time) error {
	isNews := pending != nil && pending != k.tried
	if k.tried = pending; now.Before(k.retryAt) && !isNews {
		return k.err
	}
	err := k.saveEntry()
	// While a certificate is unsaved, its pending key is what fetches it again after a restart.
	if (pending != k.saved || k.doubtful) && (pending != nil || err == nil) {
		pendingErr := k.store.SavePending(pending)
		k.saved, k.doubtful = pending, pendingErr != nil
		err = cmp.Or(err, pendingErr)
	}
	return k.settle(err, now)
}

func (k *keeper) saveEntry() error {
	if k.unsaved != nil {
		if err := k.store.Save(*k.unsaved); err != nil {
			return err
		}
		k.unsaved = nil
	}
	return nil
}

func (k *keeper) settle(err error, now time.Time) error {
	if err == nil {
		k.err, k.failures, k.retryAt = nil, 0, time.Time{}
		return nil
	}
	k.failures++
	k.err, k.retryAt = fmt.Errorf("the store: %w", err), now.Add(jitter.APIBackoff().Delay(k.failures, chance.Fraction()))
	return k.err
}
