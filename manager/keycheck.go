package manager

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/keys"
)

// A keyCheck is whether the key of a pair could sign.
type keyCheck struct {
	pair *tls.Certificate
	err  error
}

// checkKeys follows the current key until ctx ends. It runs beside the loop, because a device can be slow.
func (m *Manager) checkKeys(ctx context.Context) {
	config := m.loop.config
	var backoff retry.Counter
	var fault retry.Fault
	for ctx.Err() == nil {
		changed, check := m.Changed(), keyCheck{pair: m.Current()}
		if check.pair != nil {
			check.err = keys.Check(check.pair.PrivateKey)
		}
		m.setInputs(func(in *inputs) { in.keyCheck = check })
		fault.Set(check.err, func() {
			if check.err != nil {
				config.Logger.Error("the certificate's key cannot sign", "error", check.err)
			}
		})
		wait := cmp.Or(config.PollInterval, wallclock.Slice)
		if check.err != nil {
			wait = backoff.Fail()
		} else {
			backoff.Reset()
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-time.After(wait):
		}
	}
}

func (l *loop) keyErr() error {
	if l.current == nil || l.current.Pair != l.inputs.keyCheck.pair {
		return nil
	}
	return l.inputs.keyCheck.err
}

func (l *loop) keyIsLost() bool { return errors.Is(l.keyErr(), keys.ErrLost) }
