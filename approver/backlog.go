package approver

import (
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/jitter"
)

// retryTick is how often delayed requests are checked for being due.
const retryTick = 250 * time.Millisecond

type phase int

const (
	idle    phase = iota // until a Node changes
	queued               // for a verdict
	busy                 // with a write or a lookup
	delayed              // until a back-off ends
	settled              // for good, on a verdict that is not to be written
	gone                 // from the backlog
)

// A request is a signing request that nobody has decided.
type request struct {
	claim
	// object is replaced, never modified, so a write in flight can share it.
	object   *certv1.CertificateSigningRequest
	phase    phase
	failures int
	// answers serve for the next verdict only.
	answers []answer
	// reported is the last cause in the log.
	reported cause
}

// A backlog holds the undecided requests, and knows which to judge next.
type backlog struct {
	byName map[string]*request
	byNode map[string]map[*request]bool
	queue  []*request
	due    map[*request]time.Time
	// alarm is nil unless a request is delayed. When it fires, call wakeDue.
	alarm <-chan time.Time
}

func newBacklog() *backlog {
	return &backlog{byName: map[string]*request{}, byNode: map[string]map[*request]bool{}, due: map[*request]time.Time{}}
}

func (b *backlog) add(r *request) {
	b.byName[r.object.Name] = r
	if b.byNode[r.node] == nil {
		b.byNode[r.node] = map[*request]bool{}
	}
	b.byNode[r.node][r] = true
	b.enqueue(r)
}

func (b *backlog) remove(r *request) {
	r.phase = gone
	delete(b.byName, r.object.Name)
	delete(b.due, r)
	if delete(b.byNode[r.node], r); len(b.byNode[r.node]) == 0 {
		delete(b.byNode, r.node)
	}
}

func (b *backlog) enqueue(r *request) {
	delete(b.due, r)
	r.phase = queued
	b.queue = append(b.queue, r)
}

// next returns the request that has been queued longest, now idle, or nil.
func (b *backlog) next() *request {
	for len(b.queue) > 0 {
		if r := shift(&b.queue); r.phase == queued {
			r.phase = idle
			return r
		}
	}
	return nil
}

// wake queues the idle requests of nodes. It cuts no back-off short, so a node
// cannot drive writes or lookups by changing its status.
func (b *backlog) wake(nodes ...string) {
	for _, node := range nodes {
		for r := range b.byNode[node] {
			if r.phase == idle {
				b.enqueue(r)
			}
		}
	}
}

func (b *backlog) backOff(r *request, atLeast time.Duration) {
	r.phase = delayed
	r.failures++
	b.due[r] = time.Now().Add(max(atLeast, jitter.APIBackoff().Delay(r.failures, chance.Fraction())))
	if b.alarm == nil {
		b.alarm = time.After(retryTick)
	}
}

func (b *backlog) wakeDue(now time.Time) {
	for r, due := range b.due {
		if !due.After(now) {
			b.enqueue(r)
		}
	}
	if b.alarm = nil; len(b.due) > 0 {
		b.alarm = time.After(retryTick)
	}
}

// shift takes the first request, and leaves no reference to it behind.
func shift(queue *[]*request) *request {
	first := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return first
}
