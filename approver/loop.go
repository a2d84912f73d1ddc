package approver

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// verdictsPerTurn is how many requests are judged before the loop reads its next change.
const verdictsPerTurn = 32

// A loop is the state of one Run. One goroutine owns it. The others, which do
// all the I/O, hand their results to it with post.
type loop struct {
	*Approver
	changes chan func()
	helpers sync.WaitGroup

	cluster *inventory
	backlog *backlog
	// Each of these says why a source cannot be relied on, or is nil.
	sourceErrs []error

	writes     int
	writeFault retry.Fault
	lookups    lookups
	records    records
	successors successors
	// sawBypass is set once kube-controller-manager has approved a client request from after the start.
	sawBypass bool
	started   time.Time
}

func newLoop(a *Approver) *loop {
	l := &loop{
		Approver: a, changes: make(chan func()), cluster: newInventory(), started: time.Now(),
		lookups: lookups{nodes: map[string]bool{}},
		records: records{unwritten: map[string]unwrittenRecord{}}, successors: successors{unlisted: map[string][]pin.Issuance{}},
	}
	l.backlog = newBacklog(l.ownerOf)
	return l
}

// ownerOf goes by what is authenticated. Hosts share a credential, so one that proves its pin gets a turn of its own.
func (l *loop) ownerOf(r *request) string {
	if r.fault == nil && r.host != nil && slices.Contains(l.cluster.pins[r.node].Fingerprints, r.host.fingerprint) {
		return names.NodeUser + r.node
	}
	return r.requester
}

func (l *loop) startSources(ctx context.Context) {
	if l.config.Ping != nil {
		l.followPings(ctx)
	}
	l.followNodes(ctx)
	l.followRequests(ctx, l.config.signerName())
	if issuer := l.config.issuer(); issuer != nil {
		l.followIssuer(ctx, issuer)
	}
	if l.config.Services != nil {
		l.followService(ctx)
	}
	if l.config.Hosts != nil {
		l.followRequests(ctx, certv1.KubeAPIServerClientKubeletSignerName)
		l.followPins(ctx)
		l.followRevocations(ctx)
		l.readClusterID(ctx)
	}
}

func (l *loop) run(ctx context.Context) {
	defer l.helpers.Wait()
	ctx = l.traceAPIServer(ctx)
	l.startSources(ctx)
	always := make(chan struct{})
	close(always)
	var lastErr error
	for ctx.Err() == nil {
		// An incomplete or outdated picture could hide the Node that owns a name.
		err := cmp.Or(l.sourceErrs...)
		l.stats.setCluster(len(l.cluster.nodes), len(l.cluster.pins), l.cluster.countClones(), err)
		var more <-chan struct{}
		if err == nil {
			if unlessRoutine(lastErr) != nil {
				l.config.Logger.Info("judging requests", "nodes", len(l.cluster.nodes), "pending", len(l.backlog.byKey))
			}
			l.judgeQueued(ctx)
			l.startLookups(ctx)
			l.startListing(ctx)
			l.startRecording(ctx)
			if l.canJudge() {
				more = always
			}
		}
		lastErr = err
		select {
		case change := <-l.changes:
			change()
		case now := <-l.backlog.alarm:
			l.backlog.wakeDue(now)
		case <-more:
		case <-ctx.Done():
		}
	}
}

// post runs change on the loop's goroutine, unless ctx ends first.
func (l *loop) post(ctx context.Context, change func()) {
	select {
	case l.changes <- change:
	case <-ctx.Done():
	}
}

// canJudge is false while no write could start, so that a verdict never grows old in a queue.
func (l *loop) canJudge() bool { return l.writes < maxWrites && !l.backlog.queue.isEmpty() }

func (l *loop) judgeQueued(ctx context.Context) {
	for n := 0; n < verdictsPerTurn && l.canJudge(); n++ {
		r := l.backlog.next()
		if r != nil {
			l.act(ctx, r)
		}
	}
}

func (l *loop) forget(r *request) {
	if r != nil && r.phase != gone {
		l.backlog.remove(r)
		l.stats.close(r)
	}
}

const (
	// Most waits end within moments. One that lasts this long has its reason written on the request.
	noteAfter = 10 * time.Second
	// maxNotes keeps a node from driving writes by changing its status.
	maxNotes = 3
	// signingTime is left to the replica that has approved a request, before another signs it.
	signingTime = 2 * time.Second
)

// act judges a request, and starts what the verdict calls for.
func (l *loop) act(ctx context.Context, r *request) {
	if time.Since(r.approvedAt) < signingTime {
		l.backlog.wakeAt(r, r.approvedAt.Add(signingTime))
		return
	}
	answers := r.answers
	r.answers = nil
	v := l.policy.judge(r.parsedCSR, l.cluster, answers)
	if v.action == wait && r.overQuota {
		v = quotaVerdict()
	}
	switch {
	case v.action == wait:
		l.report(r, v)
		l.keepWaiting(ctx, r, v)
	case v.action == approve && answers == nil && l.needsLookup(r):
		l.lookups.add(r)
	case l.config.DryRun || v.action == deny && l.config.NeverDeny:
		r.phase = settled
		l.report(r, v)
	case v.action == pinKey:
		l.startPinning(ctx, r, v)
	default:
		l.startVerdict(ctx, r, v)
	}
}

func (l *loop) keepWaiting(ctx context.Context, r *request, v *verdict) {
	needsNote := !l.config.DryRun && r.approvedAt.IsZero() && r.notes < maxNotes && r.note != v.text() && len(l.backlog.byNode[r.node]) <= manyRequests
	noteAt := r.reportedAt.Add(noteAfter)
	switch {
	case needsNote && !time.Now().Before(noteAt):
		r.notes++
		l.startVerdict(ctx, r, v)
	case v.reason == lookupFailed || v.reason == lookupMismatch:
		// DNS sends no event when a record changes.
		l.backlog.backOff(r, 0)
	case needsNote:
		l.backlog.wakeAt(r, noteAt)
	}
}

// report logs and counts a verdict, unless it repeats the request's last one.
func (l *loop) report(r *request, v *verdict) {
	if r.reported == v.cause {
		return
	}
	r.reported, r.reportedAt = v.cause, time.Now()
	l.stats.count(r, v)
	who := slog.String("node", r.node)
	if l.config.Custom != nil {
		who = slog.String("requester", r.requester)
	}
	log := l.config.Logger.With("request", r.object.Name, who, "reason", string(v.reason), "detail", v.message)
	switch {
	case v.action == wait:
		log.Info("waiting")
	case v.action == deny && r.phase == settled:
		log.Warn("would deny")
	case v.action == deny:
		log.Warn("denied")
	case v.action == pinKey && r.phase == settled:
		log.Info("would pin and approve")
	case v.action == pinKey:
		log.Info("pinned")
	case r.phase == settled:
		log.Info("would approve")
	case l.config.issuer() != nil:
		log.Info("signed")
	default:
		log.Info("approved")
	}
}

const (
	maxLookups    = 256
	lookupTimeout = 5 * time.Second
)

// lookups admits one request of a node at a time, so that no node can take
// every place with names that resolve slowly.
type lookups struct {
	queue   []*request
	nodes   map[string]bool
	running int
}

// add leaves r idle if its node has a lookup already; the end of that one wakes it.
func (q *lookups) add(r *request) {
	if !q.nodes[r.node] {
		q.nodes[r.node] = true
		r.phase = busy
		q.queue = append(q.queue, r)
	}
}

func (l *loop) needsLookup(r *request) bool {
	return l.config.Resolver != nil && slices.ContainsFunc(r.addresses, func(a names.Address) bool { return a.DNS != "" })
}

func (l *loop) startLookups(ctx context.Context) {
	for q := &l.lookups; q.running < maxLookups && len(q.queue) > 0; q.running++ {
		r := shift(&q.queue)
		l.helpers.Go(func() {
			answers := resolve(ctx, l.config.Resolver, r.addresses)
			l.post(ctx, func() {
				q.running--
				delete(q.nodes, r.node)
				if r.phase != gone {
					r.answers = answers
					l.backlog.enqueue(r)
				}
				l.backlog.wake(r.node)
			})
		})
	}
}

// resolve looks up the DNS names, as far as the first that fails.
func resolve(ctx context.Context, resolver Resolver, addresses []names.Address) (answers []answer) {
	for _, address := range addresses {
		if address.DNS == "" {
			continue
		}
		ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
		ips, err := resolver.LookupNetIP(ctx, "ip", address.DNS)
		cancel()
		answers = append(answers, answer{address.DNS, ips, err})
		if err != nil {
			break
		}
	}
	return answers
}

const (
	maxWrites = 16
	// A failed write keeps its place among maxWrites for this long, which bounds
	// the load on a failing API however many requests are pending.
	failedWritePause = time.Second

	waitingCondition certv1.RequestConditionType = "Waiting"
)

// startWrite runs write on a goroutine of its own, and then finish on the loop's.
func (l *loop) startWrite(ctx context.Context, what string, write func(context.Context) error, finish func(error)) {
	l.writes++
	l.helpers.Go(func() {
		writeCtx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
		err := write(writeCtx)
		cancel()
		if ctx.Err() != nil {
			return
		}
		failed := err != nil && !isOvertaken(err)
		l.post(ctx, func() {
			if l.writeFault.Set(err) && failed {
				l.config.Logger.Warn("a write failed; trying again", "write", what, "error", l.withAdvice(err))
			}
			finish(err)
		})
		if failed {
			l.stats.countWriteFailure()
			wallclock.Sleep(ctx, max(failedWritePause, retry.After(err)))
		}
		l.post(ctx, func() { l.writes-- })
	})
}

// A serialWriter makes one write at a time, and pauses after one that fails.
type serialWriter struct {
	busy    bool
	backoff retry.Counter
}

// start calls done on the loop's goroutine if write succeeds.
func (w *serialWriter) start(ctx context.Context, l *loop, what string, write func(context.Context) error, done func()) {
	w.busy = true
	l.startWrite(ctx, what, write, func(err error) {
		if err == nil {
			w.busy = false
			w.backoff.Reset()
			done()
			return
		}
		pause := w.backoff.FailAfter(retry.After(err))
		l.helpers.Go(func() {
			wallclock.Sleep(ctx, pause)
			l.post(ctx, func() { w.busy = false })
		})
	})
}

func (l *loop) startVerdict(ctx context.Context, r *request, v *verdict) {
	r.phase = busy
	judged, isClone := r.object, v.reason == hostKeyPinned && l.isSuperseded(r)
	write := func(ctx context.Context) (err error) { v, err = l.writeVerdict(ctx, judged, v); return err }
	l.startWrite(ctx, "the verdict on "+judged.Name, write, func(err error) {
		// Only a replica whose write succeeded is sure that it had not yet seen this CSR's own certificate.
		if err == nil && isClone {
			l.noteClone(r)
		}
		if err == nil && v.action == deny && l.config.NeverDeny && r.phase != gone {
			r.phase = settled
			l.report(r, v)
			return
		}
		if err == nil && v.action != wait {
			l.report(r, v)
			l.forget(r)
		}
		switch {
		case r.phase == gone:
		case err == nil:
			r.note = v.text()
			l.backlog.enqueue(r)
		case r.object != judged && isOvertaken(err):
			l.backlog.enqueue(r)
		default:
			// After a conflict the watch brings the newer version, which ends this wait early.
			l.backlog.backOff(r, retry.After(err))
		}
	})
}

// writeVerdict sends the resourceVersion that was judged, so it fails if another replica or a person came
// first, or if the name now belongs to another request. It returns v, or the denial of an Issuer that refuses.
func (l *loop) writeVerdict(ctx context.Context, judged *certv1.CertificateSigningRequest, v *verdict) (_ *verdict, err error) {
	object := judged.DeepCopy()
	if len(object.Spec.Request) == 0 {
		if object, err = readAgain(ctx, l.config.Requests, judged); err != nil {
			return v, err
		}
	}
	var chain []byte
	if issuer := l.config.issuer(); issuer != nil && v.action == approve {
		if chain, err = l.policy.issue(issuer, object.Spec); errors.Is(err, ErrConstrained) {
			if v = denial(nameNotAllowed, quote(err.Error())); l.config.NeverDeny {
				return v, nil
			}
		} else if err != nil {
			return v, err
		}
	}
	kind := map[action]certv1.RequestConditionType{approve: certv1.CertificateApproved, deny: certv1.CertificateDenied, wait: waitingCondition}[v.action]
	switch isApproved := csrobject.IsDecided(object); {
	case !isApproved:
		if object, err = l.config.Requests.UpdateApproval(ctx, object.Name, withCondition(object, kind, v), metav1.UpdateOptions{}); err != nil || chain == nil {
			return v, err
		}
	case chain == nil:
		object = withCondition(object, certv1.CertificateFailed, v)
	}
	object.Status.Certificate = chain
	_, err = l.config.Custom.Statuses.UpdateStatus(ctx, object, metav1.UpdateOptions{})
	return v, err
}

func withCondition(object *certv1.CertificateSigningRequest, kind certv1.RequestConditionType, v *verdict) *certv1.CertificateSigningRequest {
	others := slices.DeleteFunc(object.Status.Conditions, func(c certv1.CertificateSigningRequestCondition) bool { return c.Type == waitingCondition })
	object.Status.Conditions = append(others, certv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: string(v.reason), Message: v.text(), LastUpdateTime: metav1.Now(),
	})
	return object
}

func readAgain(ctx context.Context, client RequestClient, judged *certv1.CertificateSigningRequest) (*certv1.CertificateSigningRequest, error) {
	list, err := client.List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName(judged.Name)})
	if err != nil {
		return nil, err
	}
	for _, object := range list.Items {
		if object.Name == judged.Name && object.ResourceVersion == judged.ResourceVersion {
			return &object, nil
		}
	}
	return nil, apierrors.NewConflict(certv1.Resource("certificatesigningrequests"), judged.Name, errors.New("it has changed"))
}

// isOvertaken reports whether another writer came first.
func isOvertaken(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
}
