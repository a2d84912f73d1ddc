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

// A request is a signing request that nobody has decided.
type request struct {
	claim
	requester string
	// sum is the hash of spec.request.
	sum [sha256.Size]byte
	// object is replaced, never modified, so a write in flight can share it.
	// Without its spec.request it is an outline, and a write reads it again.
	object *certv1.CertificateSigningRequest
	// charge counts against the requester's quota. A request beyond that cannot wait.
	charge    int
	overQuota bool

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
	r := &request{claim: p.inspect(object), requester: object.Spec.Username, sum: sha256.Sum256(object.Spec.Request), object: outline(object)}
	if r.fault != nil {
		r.addresses = nil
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
	r.object, r.note = later.object, later.note
	if r.overQuota {
		r.object = outline(r.object)
	}
}

func quotaVerdict() *verdict {
	return denial(tooManyRequests, "the requester's undecided requests take more than 16 MiB; ask again when they are decided or deleted")
}
