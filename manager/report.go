package manager

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/retry"
)

// A report counts what happens, and logs each thing once.
type report struct {
	log       *slog.Logger
	signer    string
	rotations map[Reason]int
	failures  map[Cause]int

	failure, store, wait retry.Fault
	damage               error
	// cause is that of failure, and obsolete means that nothing was needed at some time since.
	cause    Cause
	obsolete bool
}

func (r *report) skippedCorrupt(damage error) {
	if damage != nil {
		r.damaged("passed over damaged files in the store", damage)
	}
}

// lost takes nil for a file that is just gone.
func (r *report) lost(damage error) {
	r.damaged("the store has lost the certificate; writing it again", cmp.Or(damage, errors.New("the stored certificate is gone")))
}

func (r *report) secondWriter() {
	r.damaged("the store has a second writer", errSecondWriter)
}

var errSecondWriter = errors.New("another program, such as a kubelet that still rotates, has replaced the stored certificate")

func (r *report) damaged(message string, damage error) {
	r.damage = damage
	r.failures[DamagedStore]++
	r.log.Warn(message, "error", damage)
}

func (r *report) requesting(p *pending, rejection error) {
	attrs := []slog.Attr{slog.String("reason", string(p.reason)), slog.String("request", p.Name), slog.String("names", p.names.String())}
	if rejection != nil {
		attrs = append(attrs, slog.String("error", rejection.Error()))
	}
	r.log.LogAttrs(context.Background(), slog.LevelInfo, "requesting a certificate", attrs...)
}

func (r *report) rotated(reason Reason, request string, c *certificate) {
	r.set("", nil)
	r.rotations[reason]++
	r.log.Info("got a new certificate", "reason", reason, "request", cmp.Or(request, "another replica's"), "expires", c.leaf.NotAfter)
}

// set records a repeated failure without logging it again.
func (r *report) set(cause Cause, err error) {
	r.cause, r.obsolete = cause, false
	r.failure.Set(err)
}

func (r *report) failed(cause Cause, err error) {
	if r.obsolete {
		r.set("", nil)
	}
	r.failures[cause]++
	r.cause = cause
	if r.failure.Set(err) {
		r.log.Warn("will try again", "cause", cause, "error", err)
	}
}

// stored takes the same error until the store is tried again.
func (r *report) stored(err error) {
	if err != nil && !errors.Is(err, r.store.Err()) {
		r.failures[StoreError]++
	}
	if changed := r.store.Set(err); changed && err != nil {
		r.log.Error("cannot use the store; going on from memory, and trying it again", "error", err)
	} else if changed {
		r.log.Info("the store works again")
	}
}

// logDecision says what the manager waits for, when that changes. Failures and
// new requests have their own lines.
func (r *report) logDecision(s Status) {
	if s.State == BackingOff || s.State == Loading || s.State == Requesting && s.Stage == "" {
		return
	}
	s.StoreErr = nil
	if s.State != NoTemplate {
		s.Err = nil
	}
	if r.wait.Set(errors.New(s.String())) {
		r.logWait(s)
	}
}

func (r *report) logWait(s Status) {
	switch {
	case s.State == Idle:
		r.log.Info("the certificate is valid", "expires", s.Certificate.NotAfter, "rotateAt", s.RotateAt)
	case s.State == NoTemplate:
		r.log.Info("asking for nothing", "why", s.Err)
	case s.State == NoClient:
		r.log.Info("waiting for an API client", "reason", s.Reason)
	case s.State == Throttled:
		r.log.Warn("the names change too often; holding the next request back", "until", s.RetryAt)
	case s.Stage == csr.AwaitingApproval && r.signer == certv1.KubeAPIServerClientKubeletSignerName:
		// Whoever approves such a CSR by hand admits a node without checking its host key.
		r.log.Info("waiting for approval", "request", s.Request, "see", "certrotor status")
	case s.Stage == csr.AwaitingApproval:
		r.log.Info("waiting for approval", "request", s.Request, "approve", "kubectl certificate approve "+s.Request)
	default:
		r.log.Info("approved; waiting for the signer", "request", s.Request)
	}
}
