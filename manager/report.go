package manager

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"github.com/certrotor/certrotor/csr"
)

// A report counts what happens, and logs each thing once.
type report struct {
	log       *slog.Logger
	rotations map[Reason]int
	failures  map[Cause]int

	err, storeErr, damage error
	// cause is that of err, and moot means that nothing was needed at some time since.
	cause    Cause
	moot     bool
	lastWait string
}

func newReport(log *slog.Logger, damage error) report {
	r := report{log: log, damage: damage, rotations: map[Reason]int{}, failures: map[Cause]int{}}
	if damage != nil {
		r.failures[DamagedStore]++
		log.Warn("passed over damaged files in the store", "error", damage)
	}
	return r
}

// lost takes nil for a file that is just gone.
func (r *report) lost(damage error) {
	r.damage = cmp.Or(damage, errors.New("the current file is gone"))
	r.failures[DamagedStore]++
	r.log.Warn("the store has lost the certificate; writing it again", "error", r.damage)
}

func (r *report) requesting(p *pending, rejection error) {
	attrs := []slog.Attr{slog.String("reason", string(p.reason)), slog.String("request", p.Name), slog.String("names", p.names.String())}
	if rejection != nil {
		attrs = append(attrs, slog.String("error", rejection.Error()))
	}
	r.log.LogAttrs(context.Background(), slog.LevelInfo, "requesting a certificate", attrs...)
}

func (r *report) rotated(p *pending, h *holding) {
	r.err = nil
	r.rotations[p.reason]++
	r.log.Info("got a new certificate", "reason", p.reason, "request", p.Name, "expires", h.Pair.Leaf.NotAfter)
}

func (r *report) failed(cause Cause, err error) {
	r.failures[cause]++
	if r.err == nil || r.moot || r.err.Error() != err.Error() {
		r.log.Warn("will try again", "cause", cause, "error", err)
	}
	r.err, r.cause, r.moot = err, cause, false
}

func (r *report) stored(err error) {
	switch {
	case errors.Is(err, r.storeErr):
		return
	case err == nil:
		r.log.Info("the store works again")
	case r.storeErr == nil || r.storeErr.Error() != err.Error():
		r.log.Error("cannot write to the store; going on from memory, and retrying the write", "error", err)
	}
	if r.storeErr = err; err != nil {
		r.failures[StoreError]++
	}
}

// logDecision says what the manager waits for, when that changes. Failures and
// new requests have their own lines.
func (r *report) logDecision(s Status) {
	if s.State == BackingOff || s.State == Requesting && s.Stage == "" {
		return
	}
	wait := s
	if wait.StoreErr = nil; s.State != NoTemplate {
		wait.Err = nil
	}
	if wait.String() == r.lastWait {
		return
	}
	r.lastWait = wait.String()
	switch {
	case s.State == Idle:
		r.log.Info("the certificate is valid", "expires", s.Certificate.NotAfter, "rotateAt", s.RotateAt)
	case s.State == NoTemplate:
		r.log.Info("asking for nothing", "why", s.Err)
	case s.State == NoClient:
		r.log.Info("waiting for an API client", "reason", s.Reason)
	case s.State == Throttled:
		r.log.Warn("the names change too often; holding the next request back", "until", s.RetryAt)
	case s.Stage == csr.AwaitingApproval:
		r.log.Info("waiting for approval", "request", s.Request, "approve", "kubectl certificate approve "+s.Request)
	default:
		r.log.Info("approved; waiting for the signer", "request", s.Request)
	}
}
