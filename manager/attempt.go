package manager

import (
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

// pending is the latest request. It outlives any number of attempts.
type pending struct {
	*store.Pending
	// request and names are nil for a stored key until a template turns out to fit it.
	request *csr.Request
	names   names.Set
	// reason is why it was first tried in this run.
	reason Reason
	// filed means that the cluster may have it, and refused that it can give no certificate.
	filed, refused bool
	// fromReplica means that another replica made it in this run, with whatever credentials it has.
	fromReplica bool
	// superseded means that it is no longer needed. It leaves the store, but is
	// taken up again if a flapping address comes back.
	superseded bool
}

// An attempt is one call of Obtain, in its own goroutine.
type attempt struct {
	cancel  context.CancelFunc
	result  chan result
	stage   latest.Value[csr.Stage]
	started time.Time
}

type result struct {
	pair *tls.Certificate
	err  error
}

// recognize builds the request of a stored key, which may be nil, if that was made for what is wanted now.
func (l *loop) recognize(p *pending) {
	if p == nil || p.request != nil || l.wanted == nil || !l.config.couldGenerate(p.Key) {
		return
	}
	if request, err := csr.New(p.Key, l.specWithin(p.LifetimeLimit), l.inputs.template); err == nil && request.Name() == p.Name {
		p.request, p.names, l.lastAsked = request, l.wanted, l.wanted
		l.lifetimeLimit = cmp.Or(p.LifetimeLimit, l.lifetimeLimit)
	}
}

// specWithin returns the Spec with a lifetime of at most limit, unless that is zero.
func (l *loop) specWithin(limit time.Duration) csr.Spec {
	spec := l.config.Spec
	if limit > 0 {
		spec.Lifetime = min(cmp.Or(spec.Lifetime, limit), limit)
	}
	return spec
}

// fits reports whether p, which may be nil, can still give what is wanted.
func (p *pending) fits(wanted names.Set) bool {
	return p != nil && !p.refused && wanted != nil && slices.Equal(p.names, wanted)
}

func (l *loop) startAttempt(ctx context.Context) {
	if !l.pending.fits(l.wanted) {
		l.stopAttempt()
		if err := l.replacePending(); err != nil {
			l.report.failed(KeyError, err)
			l.backoff.apiFailed(l.wanted, l.now, 0)
			l.manager.wake.Send()
			return
		}
	}
	if l.attempt != nil {
		return
	}
	if l.isChange() {
		l.backoff.changed(l.now)
	}
	l.lastAsked = l.wanted
	p := l.pending
	if p.superseded {
		p.reason, p.superseded = "", false
	}
	// The key is stored before the request leaves. If the store fails or hangs, the request
	// leaves all the same: a spare request after a crash is better than a stranded node.
	if !l.saver.hasTried(p.Pending) {
		return
	}
	if p.reason == "" {
		p.reason = l.decision.reason
		l.report.requesting(p, l.rejection())
	}
	var credential *tls.Certificate
	if c := l.current; c != nil && !l.rejected && (c.shared || c.hasSubject(l.wanted)) {
		credential = l.manager.Current()
	}
	ctx, cancel := context.WithCancel(ctx)
	a := &attempt{cancel: cancel, result: make(chan result, 1), started: l.now}
	l.attempt = a
	clientFor, request, fromReplica, wake := l.inputs.clientFor, p.request, p.fromReplica, l.manager.wake
	go func() {
		var r result
		var client csr.Client
		if client, r.err = clientFor(credential); !fromReplica {
			client = &resumingClient{Client: client}
		}
		if r.err == nil {
			r.pair, r.err = request.Obtain(ctx, client, func(stage csr.Stage) { a.stage.Store(&stage); wake.Send() })
		}
		a.result <- r
	}()
}

var errOtherRequester = errors.New("other credentials filed it")

// A resumingClient does not wait on a CSR that other credentials filed, since an approver judges a CSR by who filed it.
type resumingClient struct {
	csr.Client
	// resumed is the CSR that was there already, until its requester has been compared.
	resumed *certv1.CertificateSigningRequest
}

func (c *resumingClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := c.Client.Create(ctx, request, options)
	if apierrors.IsAlreadyExists(err) {
		c.resumed = request
	}
	return created, err
}

// List learns who the client is from a dry run, in which the API server fills in the requester and stores nothing.
func (c *resumingClient) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	list, err := c.Client.List(ctx, options)
	if err != nil || c.resumed == nil || len(list.Items) != 1 {
		return list, err
	}
	if found := &list.Items[0]; found.Spec.Username != "" && csrobject.Condition(found, certv1.CertificateApproved) == nil {
		probe := c.resumed.DeepCopy()
		probe.Name = probe.Name[:len(probe.Name)-1] + "x" // A dry run needs a free name too.
		probe, err = c.Client.Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		switch {
		case apierrors.IsBadRequest(err) || apierrors.IsForbidden(err): // An admission webhook may refuse dry runs.
		case err != nil:
			return nil, err
		case probe.Spec.Username != found.Spec.Username || !sets.New(probe.Spec.Groups...).Equal(sets.New(found.Spec.Groups...)):
			return nil, fmt.Errorf("%w, as %q", errOtherRequester, found.Spec.Username)
		}
	}
	c.resumed = nil
	return list, nil
}

func (l *loop) replacePending() error {
	key, err := l.config.generateKey()
	if err != nil {
		return fmt.Errorf("generate a key: %w", err)
	}
	request, err := csr.New(key, l.specWithin(l.lifetimeLimit), l.inputs.template)
	if err != nil {
		return err
	}
	stored := &store.Pending{Key: key, Name: request.Name(), Since: l.now, LifetimeLimit: l.lifetimeLimit}
	l.pending = &pending{Pending: stored, request: request, names: l.wanted}
	return nil
}

func (l *loop) stopAttempt() {
	if l.attempt != nil {
		l.attempt.cancel()
		<-l.attempt.result
		l.endAttempt()
	}
}

const staleAfter = 15 * time.Minute

// stopStaleAttempt has a CSR that nobody approves taken up again, since the credentials may have been replaced meanwhile.
func (l *loop) stopStaleAttempt() {
	if a := l.attempt; a != nil && *cmp.Or(a.stage.Load(), new(csr.Stage)) == csr.AwaitingApproval && l.now.Sub(a.started) >= staleAfter {
		l.stopAttempt()
		l.backoff.apiErrors.Reset()
	}
}

// endAttempt returns whether the attempt saw its request in the cluster.
func (l *loop) endAttempt() (reached bool) {
	l.attempt.cancel()
	reached = l.attempt.stage.Load() != nil
	l.pending.filed = l.pending.filed || reached
	l.attempt, l.saver.triedPending = nil, nil // The next attempt first gives the store another chance.
	return reached
}

func (l *loop) rejection() error {
	if !l.rejected {
		return nil
	}
	return cmp.Or(l.keyErr(), l.inputs.rejection)
}

// steadyAttempt is how long an attempt must have worked for its failure to count as the first in a row.
const steadyAttempt = 30 * time.Second

// conclude acts on the result of an attempt.
func (l *loop) conclude(ctx context.Context, r result) {
	steady := l.now.Sub(l.attempt.started) >= steadyAttempt
	reached := l.endAttempt()
	if reached && steady {
		l.backoff.apiErrors.Reset()
	}
	p := l.pending
	ended, isOutcome := errors.AsType[*csr.Error](r.err)
	switch {
	case r.err == nil:
		l.receive(r.pair)
		taken := l.pending == nil
		l.awaitSave(ctx)
		if taken {
			l.publishAnswer()
		}
	case errors.Is(r.err, errOtherRequester):
		p.refused = true
		l.config.Logger.Info("giving the pending request up", "why", r.err)
	case errors.Is(r.err, keys.ErrLost):
		// The pending key cannot sign its CSR, so the next attempt makes another.
		p.refused = true
		l.report.failed(KeyError, r.err)
		l.backoff.apiFailed(p.names, l.now, 0)
	case !isOutcome:
		l.report.failed(APIError, r.err)
		l.backoff.apiFailed(p.names, l.now, retry.After(r.err))
	case ended.Outcome == csr.Deleted:
		l.report.failed(Cause(ended.Outcome), ended)
		l.backoff.apiFailed(p.names, l.now, 0)
	case l.takeLifetimeLimit(ended):
		p.refused = true
	default:
		l.refuse(Cause(ended.Outcome), ended)
	}
}

// takeLifetimeLimit notes a new limit in a denial, and reports whether to ask again at once.
// Only the first limit skips the back-off, so that no approver can drive a loop.
func (l *loop) takeLifetimeLimit(ended *csr.Error) bool {
	limit := csrobject.LifetimeLimit(ended.Reason, ended.Message)
	asked, next := l.specWithin(l.pending.LifetimeLimit), l.specWithin(limit)
	if ended.Outcome != csr.Denied || next.Validate() != nil || limit <= 0 || next.Lifetime == asked.Lifetime {
		return false
	}
	first := l.lifetimeLimit == 0
	l.lifetimeLimit = limit
	l.config.Logger.Info("the approver limits the lifetime; asking for that from now on", "lifetime", limit)
	return first
}

// refuse ends the pending request. Its key stays in the store until the next
// request, so that a process in a crash loop finds the refusal and adds nothing.
func (l *loop) refuse(cause Cause, err error) {
	l.pending.refused = true
	l.report.failed(cause, err)
	l.backoff.refused(l.pending.names, l.now, cmp.Or(l.config.RefusalBackoff, refusalBackoff(l.now, l.current)))
}

// receive checks an answer, and takes it if it is no worse than the current certificate.
func (l *loop) receive(pair *tls.Certificate) {
	p := l.pending
	pair = chain.Complete(pair, l.manager.readInputs().cas, l.now)
	answer, err := newCertificate(store.Entry{Pair: pair, Received: l.now, Signer: l.config.Spec.SignerName, Requested: p.names}, l.config)
	if err == nil {
		err = answer.check(l.now)
	}
	if hasBetter := l.current != nil && !l.current.expired(l.now) && checkUsages(l.current.leaf, l.config.Spec) == nil; err == nil && (hasBetter || !l.config.Lenient) {
		err = checkUsages(answer.leaf, l.config.Spec)
	}
	if err != nil {
		l.refuse(Cause(csr.BadAnswer), &csr.Error{Request: p.Name, Outcome: csr.BadAnswer, Message: err.Error()})
		return
	}
	if l.current != nil && !l.rejected && l.current.beats(answer, essential(l.wanted, l.config), l.now) {
		if len(answer.lacking) > 0 {
			l.refuse(MissingNames, fmt.Errorf("%w, so the present certificate stays", answer.lackingError()))
		}
		// Otherwise it answers an earlier template, and can be fetched again if that comes back.
		p.superseded = len(answer.lacking) == 0
		return
	}

	if old := l.own; old != nil {
		answer.GainedNoTime = answer.leaf.NotAfter.Equal(old.leaf.NotAfter) && answer.leaf.NotBefore.After(old.leaf.NotBefore)
	}
	l.own, l.pending, l.forced = answer, nil, false
	l.saver.unsaved = &answer.Entry
	l.report.rotated(p.reason, p.Name, answer)
	var repeatReasons []Reason
	if p.reason == Rejected || l.rejected {
		repeatReasons = append(repeatReasons, Rejected)
	}
	if len(answer.lacking) > 0 {
		repeatReasons = append(repeatReasons, Incomplete)
		l.report.failed(MissingNames, answer.lackingError())
	}
	l.backoff.issued(repeatReasons, l.now, answer)
	// A certificate that is old on arrival shows a clock that runs ahead, by which the next is just as old.
	if l.now.Sub(answer.Pair.Leaf.NotBefore) > 2*clockSkew {
		l.backoff.nextRotation = l.now.Add(leastRotationGap)
	}
}
