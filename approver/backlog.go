package approver

import (
	"time"

	certv1 "k8s.io/api/certificates/v1"
)

const (
	// retryTick is how often requests are checked for being due.
	retryTick = 250 * time.Millisecond
	// A node with more requests than this gets no notes, and a change to it takes effect after wakePause for each.
	manyRequests = 100
	wakePause    = time.Millisecond
)

// A backlog holds the undecided requests, and knows which to judge next.
type backlog struct {
	byKey  map[requestKey]*request
	byNode map[string]map[*request]bool
	// usage is the memory that each requester's requests take.
	usage map[string]int
	queue fairQueue
	// owner says whose turn in the queue a request takes.
	owner func(*request) string
	due   map[*request]time.Time
	// alarm is nil unless a request is due at some time. When it fires, call wakeDue.
	alarm <-chan time.Time
}

func newBacklog(owner func(*request) string) *backlog {
	return &backlog{
		byKey: map[requestKey]*request{}, byNode: map[string]map[*request]bool{}, usage: map[string]int{},
		queue: fairQueue{byOwner: map[string][]*request{}}, owner: owner, due: map[*request]time.Time{},
	}
}

func (b *backlog) add(r *request) {
	if b.usage[r.requester]+r.size() > quotaBytes {
		r.exceedQuota()
	}
	r.charge = r.size()
	b.usage[r.requester] += r.charge
	b.byKey[keyOf(r.object)] = r
	if b.byNode[r.node] == nil {
		b.byNode[r.node] = map[*request]bool{}
	}
	b.byNode[r.node][r] = true
	b.enqueue(r)
}

func (b *backlog) remove(r *request) {
	r.phase = gone
	delete(b.byKey, keyOf(r.object))
	delete(b.due, r)
	b.usage[r.requester] -= r.charge
	if b.usage[r.requester] == 0 {
		delete(b.usage, r.requester)
	}
	delete(b.byNode[r.node], r)
	if len(b.byNode[r.node]) == 0 {
		delete(b.byNode, r.node)
	}
}

func (b *backlog) enqueue(r *request) {
	delete(b.due, r)
	r.phase = queued
	b.queue.push(b.owner(r), r)
}

// next returns the request whose turn it is, now idle, or nil.
func (b *backlog) next() *request {
	for !b.queue.isEmpty() {
		r := b.queue.pop()
		if r.phase == queued {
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
		requests := b.byNode[node]
		later := time.Now().Add(time.Duration(len(requests)) * wakePause)
		for r := range requests {
			switch {
			case r.phase != idle:
			case len(requests) > manyRequests:
				b.wakeAt(r, later)
			default:
				b.enqueue(r)
			}
		}
	}
}

// wakeAt queues r at this time, unless something does so earlier.
func (b *backlog) wakeAt(r *request, at time.Time) {
	if due, isDue := b.due[r]; !isDue || at.Before(due) {
		b.due[r] = at
	}
	if b.alarm == nil {
		b.alarm = time.After(retryTick)
	}
}

func (b *backlog) backOff(r *request, atLeast time.Duration) {
	r.phase = delayed
	delay := r.backoff.FailAfter(atLeast)
	b.wakeAt(r, time.Now().Add(delay))
}

func (b *backlog) wakeDue(now time.Time) {
	for r, due := range b.due {
		if !due.After(now) {
			b.enqueue(r)
		}
	}
	b.alarm = nil
	if len(b.due) > 0 {
		b.alarm = time.After(retryTick)
	}
}

// A requestKey has the signer, because each signer has a watch of its own, and a name can pass between them.
type requestKey struct{ signer, name string }

func keyOf(object *certv1.CertificateSigningRequest) requestKey {
	return requestKey{object.Spec.SignerName, object.Name}
}
