package manager

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/retry"
)

// A State is what a Manager is doing.
type State string

// The states.
const (
	// Idle means that the certificate is right and not due.
	Idle       State = "idle"
	NoTemplate State = "no_template"
	NoClient   State = "no_client"
	Requesting State = "requesting"
	// BackingOff follows a failure.
	BackingOff State = "backing_off"
	// Throttled follows too many changes of template.
	Throttled State = "throttled"
	// Loading lasts until a [ContextStore] has been read.
	Loading State = "loading"
)

// A Reason is why a new certificate is needed. It is empty if none is.
type Reason string

// The reasons. When several hold, the first one counts.
const (
	Missing      Reason = "missing"
	Expired      Reason = "expired"
	NotYetValid  Reason = "not_yet_valid"
	Bootstrapped Reason = "bootstrap_pair"
	// Rejected comes from [Manager.SetRejected], and from [keys.ErrLost].
	Rejected Reason = "rejected"
	// Changed means that other names, usages or another signer are wanted.
	Changed Reason = "changed"
	// Forced comes from [Manager.Renew].
	Forced Reason = "forced"
	Due    Reason = "due"
	// Incomplete means that the signer left out a name.
	Incomplete Reason = "incomplete"
	// Resumed means that an earlier run left a request pending.
	Resumed Reason = "resumed"
)

// A Cause is a kind of failure: one of the constants below, or a [csr.Outcome].
type Cause string

// The causes besides a request's outcomes.
const (
	APIError     Cause = "api"
	MissingNames Cause = "missing_names"
	StoreError   Cause = "store"
	DamagedStore Cause = "damaged_store"
	// KeyError is a failure to make a key, or the loss of a pending one.
	KeyError Cause = "key"
)

// Status is a Manager's state at one moment.
type Status struct {
	State  State
	Reason Reason
	// Err is the latest failure, or why there is no template. It is nil once all is
	// well, and an API error ends as soon as the API shows the request.
	Err error
	// Cause is the kind of that failure, or empty. Err wraps the API's error or the [*csr.Error].
	Cause Cause
	// RetryAt is set while BackingOff or Throttled.
	RetryAt time.Time

	// Certificate is the current one, also after it has expired, and RotateAt is when it is due.
	// Its NotBefore and NotAfter are those of the chain, in which an intermediate may end first.
	Certificate *x509.Certificate
	RotateAt    time.Time

	// GainedNoTime means that the last renewal ends when the certificate before it did, as when the signer's CA ends then.
	GainedNoTime bool

	// Request is the name of the request without an answer, if there is one, and
	// Since is when it was first tried. Stage is empty until the API has it.
	Request string
	Since   time.Time
	Stage   csr.Stage

	// KeyErr is set while the current key, a [keys.Checker], cannot sign.
	KeyErr error
	// KeyUnchecked means that a stored key from [Config.Keys] has not been tried yet.
	KeyUnchecked bool
	// StoreErr is set while the store fails or hangs, and is being retried, or holds another program's certificate.
	StoreErr error
	// Damage is what the store last had to pass over or lost, or says that it has a second writer.
	Damage error

	// Rotations counts new certificates, and Failures counts failures, since New.
	Rotations map[Reason]int
	Failures  map[Cause]int
}

func (s Status) clone() Status {
	s.Rotations, s.Failures = maps.Clone(s.Rotations), maps.Clone(s.Failures)
	return s
}

// String gives the state and its cause in one sentence.
func (s Status) String() string {
	var text string
	switch {
	case s.State == Idle:
		text = "valid, rotating at " + s.RotateAt.Format(time.RFC3339)
	case s.State == NoTemplate && s.Err != nil:
		return s.Err.Error()
	case s.State == Loading && s.StoreErr != nil:
		return "waiting for " + s.StoreErr.Error()
	case s.State == Loading:
		text = "reading the store"
	case s.State == NoClient:
		text = "waiting for an API client"
	case s.State == Requesting && s.Stage != "":
		text = fmt.Sprintf("request %s is %s", s.Request, s.Stage)
	case s.State == Requesting:
		text = "sending a request"
	case s.State == Throttled:
		text = "the names change too often, asking at " + s.RetryAt.UTC().Format(time.RFC3339)
	case s.State == BackingOff:
		text = "trying again at " + s.RetryAt.UTC().Format(time.RFC3339)
	}
	if s.Err != nil {
		text += " after: " + s.Err.Error()
	}
	if s.StoreErr != nil {
		text += "; not stored: " + s.StoreErr.Error()
	}
	return text
}

// A statusError reads as its Status, and wraps that one's errors.
type statusError struct{ Status }

func (e statusError) Error() string { return e.String() }

func (e statusError) Unwrap() error { return errors.Join(e.Err, e.StoreErr) }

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
	r.damaged("the store has a second writer", ErrSecondWriter)
}

var errClockAhead = errors.New("the last certificate was old when it arrived; check this host's clock")

// ErrSecondWriter is the [Status.StoreErr] of a store whose certificate is not the one in use.
var ErrSecondWriter = errors.New("another program, such as a kubelet that still rotates, has replaced the stored certificate")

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
