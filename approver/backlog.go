package approver

import (
	"cmp"
	"crypto/sha256"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/retry"
)

// Whoever can file a request chooses its size and their number, so these bound what the approver keeps.
const (
	// maxKeptBytes is the largest object that is kept whole. A usual one has under 2 KiB.
	maxKeptBytes = 8 << 10
	// maxNameBytes is the longest name of a request that is judged. The API sets no limit.
	maxNameBytes = 1 << 10
	// quotaBytes is for the undecided requests of one user.
	quotaBytes = 16 << 20
	// fewAddresses is how many a request beyond that quota may have.
	fewAddresses = 16
)

type phase int

const (
	idle    phase = iota // until the cluster changes, or it is due
	queued               // for a verdict
	busy                 // with a write or a lookup
	delayed              // until a back-off ends
	settled              // for good, on a verdict that is not to be written
	gone                 // from the backlog
)

// A request is a CSR that nobody has decided, or that an Issuer has yet to sign.
type request struct {
	parsedCSR
	requester string
	// sum is the hash of spec.request.
	sum [sha256.Size]byte
	// object is replaced, never modified, so a write in flight can share it.
	// Without its spec.request it is an outline, and a write reads it again.
	object *certv1.CertificateSigningRequest
	// charge counts against the requester's quota. A request beyond that cannot wait.
	charge    int
	overQuota bool

	// approvedAt is when the object was first seen approved, or zero.
	approvedAt time.Time

	phase   phase
	backoff retry.Counter
	// answers serve for the next verdict only.
	answers []answer
	// reported is the last cause in the log.
	reported   cause
	reportedAt time.Time
	// note is the message of the object's Waiting condition, and notes counts our writes of it.
	note  string
	notes int
}

func (p *policy) newRequest(object *certv1.CertificateSigningRequest) *request {
	r := &request{parsedCSR: p.inspect(object), requester: object.Spec.Username, sum: sha256.Sum256(object.Spec.Request), object: outline(object)}
	if r.fault != nil {
		r.addresses = nil
	}
	if csrobject.IsDecided(object) {
		r.approvedAt = time.Now()
	}
	if note := csrobject.Condition(object, waitingCondition); note != nil {
		r.note = note.Message
	}
	// The server keeps the managed fields when an update leaves them out.
	whole := *object
	whole.ManagedFields = nil
	if whole.Size() <= maxKeptBytes {
		r.object = whole.DeepCopy()
	}
	return r
}

func outline(object *certv1.CertificateSigningRequest) *certv1.CertificateSigningRequest {
	return &certv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: object.Name, UID: object.UID, ResourceVersion: object.ResourceVersion, CreationTimestamp: object.CreationTimestamp},
		Spec:       certv1.CertificateSigningRequestSpec{SignerName: object.Spec.SignerName},
	}
}

// size estimates the memory that r takes.
func (r *request) size() int {
	const fixed, perAddress = 512, 40
	size := fixed + r.object.Size()
	for _, address := range r.addresses {
		size += perAddress + len(address.DNS)
	}
	return size
}

func (r *request) exceedQuota() {
	r.overQuota, r.object = true, outline(r.object)
	if len(r.addresses) > fewAddresses {
		r.addresses, r.fault = nil, cmp.Or(r.fault, quotaVerdict())
	}
}

// update takes on a later version of the object.
func (r *request) update(later *request) {
	r.object, r.note, r.approvedAt = later.object, later.note, cmp.Or(r.approvedAt, later.approvedAt)
	if r.overQuota {
		r.object = outline(r.object)
	}
}

func quotaVerdict() *verdict {
	return denial(tooManyRequests, "the requester's undecided requests take more than 16 MiB; ask again when they are decided or deleted")
}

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

// A fairQueue gives each owner one turn in a round, however many requests it has.
type fairQueue struct {
	byOwner map[string][]*request
	round   []string
}

func (q *fairQueue) isEmpty() bool { return len(q.round) == 0 }

func (q *fairQueue) push(owner string, r *request) {
	if len(q.byOwner[owner]) == 0 {
		q.round = append(q.round, owner)
	}
	q.byOwner[owner] = append(q.byOwner[owner], r)
}

func (q *fairQueue) pop() *request {
	owner := shift(&q.round)
	requests := q.byOwner[owner]
	r := shift(&requests)
	if len(requests) == 0 {
		delete(q.byOwner, owner)
	} else {
		q.byOwner[owner], q.round = requests, append(q.round, owner)
	}
	return r
}

// shift takes the first item, and leaves no reference to it behind.
func shift[T string | *request](queue *[]T) T {
	first := (*queue)[0]
	clear((*queue)[:1])
	*queue = (*queue)[1:]
	return first
}
