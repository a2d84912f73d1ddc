package approver

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/hosts/pin"
	"github.com/certrotor/certrotor/internal/retry"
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
		return nodeUserPrefix + r.node
	}
	return r.requester
}

func (l *loop) startSources(ctx context.Context) {
	if l.config.Ping != nil {
		l.followPings(ctx)
	}
	l.followNodes(ctx)
	l.followRequests(ctx, certv1.KubeletServingSignerName)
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
