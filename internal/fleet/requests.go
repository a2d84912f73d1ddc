package fleet

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A Request is a CertificateSigningRequest for a node's client or serving certificate.
type Request struct {
	Name        string    `json:"name"`
	Certificate string    `json:"certificate"`
	Created     time.Time `json:"created"`
	// Stage is how far it has come, and Reason is what the approver or the signer has said.
	Stage  string `json:"stage"`
	Reason string `json:"reason,omitempty"`

	issued bool
}

// follows takes the one without a certificate of two from the same second.
func (r Request) follows(other Request) bool {
	return r.Created.After(other.Created) || r.Created.Equal(other.Created) && !r.issued
}

func (r Request) String() string {
	return strings.TrimSuffix(fmt.Sprintf("%s request %s %s: %s", r.Certificate, r.Name, r.Stage, r.Reason), ": ")
}

// ReadRequests looks up the requests of the nodes that are not healthy. With none, it sends nothing.
func (v *View) ReadRequests(ctx context.Context) error {
	nodes, _ := v.Nodes()
	unhealthy, found, now := map[string]Node{}, map[string][]Request{}, time.Now()
	for _, n := range nodes {
		if n.Report == nil || judge(n, now).State != Healthy {
			unhealthy[n.Name] = n
		}
	}
	for _, kind := range [][2]string{{Client, certv1.KubeAPIServerClientKubeletSignerName}, {Serving, certv1.KubeletServingSignerName}} {
		latest, err := v.latestRequests(ctx, kind[1], unhealthy)
		if err != nil {
			return fmt.Errorf("read the signing requests: %w", err)
		}
		for name, r := range latest {
			r.Certificate = kind[0]
			found[name] = append(found[name], r)
		}
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.requests = found
	return nil
}

// awaits leaves out a request that a node with a current report has given up, or explains itself.
func (n Node) awaits(r Request, now time.Time) bool {
	return !r.issued && (n.Report == nil || n.reports(r) || slices.ContainsFunc(n.Report.Certificates, func(c Certificate) bool {
		return c.Name == r.Certificate && c.why(now) == "" && now.After(c.RotateAt)
	}))
}

func (n Node) reports(r Request) bool {
	return slices.ContainsFunc(n.Certificates(), func(c Certificate) bool { return c.Request != "" && c.Request == r.Name })
}

// latestRequests returns each node's newest request to signer, or the one that its report names.
func (v *View) latestRequests(ctx context.Context, signer string, nodes map[string]Node) (map[string]Request, error) {
	api, err := kube.CSRs().On(v.conn, "")
	if err != nil || len(nodes) == 0 {
		return nil, err
	}
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: api, FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String(),
	}
	latest := map[string]Request{}
	return latest, stream.Each(ctx, func(object *certv1.CertificateSigningRequest) {
		n, selected := nodes[subjectNode(object)]
		if old, next := latest[n.Name], readRequest(object); selected && (n.reports(next) || !n.reports(old) && next.follows(old)) {
			latest[n.Name] = next
		}
	})
}

func subjectNode(request *certv1.CertificateSigningRequest) string {
	if block, _ := pem.Decode(request.Spec.Request); block != nil {
		if parsed, err := x509.ParseCertificateRequest(block.Bytes); err == nil {
			return strings.TrimPrefix(parsed.Subject.CommonName, "system:node:")
		}
	}
	return ""
}

func readRequest(object *certv1.CertificateSigningRequest) Request {
	r := Request{Name: printable(object.Name), Created: object.CreationTimestamp.UTC(), Stage: "awaits approval", issued: len(object.Status.Certificate) > 0}
	for _, stage := range []struct {
		condition certv1.RequestConditionType
		name      string
	}{
		// certrotor approve says in the first why it waits.
		{"Waiting", r.Stage}, {certv1.CertificateApproved, "awaits the signer"}, {certv1.CertificateFailed, "failed at the signer"}, {certv1.CertificateDenied, "was denied"},
	} {
		if c := csrobject.Condition(object, stage.condition); c != nil {
			r.Stage, r.Reason = stage.name, printable(strings.Trim(c.Reason+": "+c.Message, ": "))
		}
	}
	return r
}
