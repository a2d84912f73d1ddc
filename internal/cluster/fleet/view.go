package fleet

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// annotate asks for only the Node's metadata in the answer: the rest is most of its size.
// An empty value deletes the annotation.
func annotate(ctx context.Context, conn *kube.Conn, name, key, value string) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	change := map[string]*string{key: &value}
	if value == "" {
		change[key] = nil
	}
	patch, _ := json.Marshal(map[string]map[string]map[string]*string{"metadata": {"annotations": change}})
	_, err := kube.NodeMetadata().On(conn, "").Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// A View is an operator's picture of the selected Nodes. It is safe for concurrent use.
type View struct {
	conn     *kube.Conn
	selector string

	changed latest.Signal

	mu    sync.Mutex
	nodes map[string]Node
	err   error
	// csrs and probes are by node name. probes is nil unless a probe has been asked for.
	csrs   map[string][]CSR
	probes map[string]probeResult
}

// NewView takes a label selector, which may be empty. It sends nothing, and calls credentials as [kube.Open] does.
func NewView(credentials func() (*rest.Config, error), selector string) (*View, error) {
	if _, err := labels.Parse(selector); err != nil {
		return nil, fmt.Errorf("the selector: %w", err)
	}
	conn, err := kube.Open(credentials)
	if err != nil {
		return nil, err
	}
	return &View{conn: conn, selector: selector, err: errors.New("the Nodes have not been listed yet")}, nil
}

// Changed returns a channel that is closed when the Nodes or [View.Err] may next have changed.
func (v *View) Changed() <-chan struct{} { return v.changed.Changed() }

// Follow keeps the Nodes current until ctx ends. After each list and each
// failure it calls goOn, and returns if that is false.
func (v *View) Follow(ctx context.Context, goOn func() bool) {
	stream := listwatch.Stream[*corev1.Node, *corev1.NodeList]{API: kube.Nodes().On(v.conn, ""), LabelSelector: v.selector, Resume: true}
	var filling map[string]Node
	for event, err := range stream.Events(ctx) {
		v.mu.Lock()
		switch {
		case err != nil:
			v.err = fmt.Errorf("read the Nodes: %w", err)
		case event.Kind == listwatch.Listing:
			filling = map[string]Node{}
		case event.Kind == listwatch.Listed || event.Kind == listwatch.Current:
			v.nodes, v.err = filling, nil
		case event.Kind == listwatch.Put:
			filling[event.Object.Name] = readNode(event.Object)
		case event.Kind == listwatch.Deleted:
			delete(filling, event.Object.Name)
		}
		v.mu.Unlock()
		v.changed.Send()
		if (err != nil || event.Kind == listwatch.Listed) && !goOn() {
			return
		}
	}
}

// Nodes returns the last that were read, unsorted, and why they may be out of date.
// They have what [View.ReadCSRs] and [View.Probe] found last.
func (v *View) Nodes() ([]Node, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	nodes, now := make([]Node, 0, len(v.nodes)), time.Now()
	for name, n := range v.nodes {
		if v.probes != nil && n.needsProbe() {
			probed := cmp.Or(v.probes[name], probeResult{err: errNotProbed})
			n.Probed, n.probeErr = probed.certificate, probed.err
		}
		n.CSRs = slices.DeleteFunc(slices.Clone(v.csrs[name]), func(r CSR) bool { return !n.awaits(r, now) })
		nodes = append(nodes, n)
	}
	return nodes, v.err
}

// Err says why the Nodes may be out of date.
func (v *View) Err() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.err
}

// node returns the zero Node for one that is not there.
func (v *View) node(name string) Node {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.nodes[name]
}

// A CSR is a CertificateSigningRequest for a node's client or serving certificate.
type CSR struct {
	Name        string    `json:"name"`
	Certificate string    `json:"certificate"`
	Created     time.Time `json:"created"`
	// Stage is how far it has come, and Reason is what the approver or the signer has said.
	Stage  string `json:"stage"`
	Reason string `json:"reason,omitempty"`

	issued bool
}

// follows takes the one without a certificate of two from the same second.
func (r CSR) follows(other CSR) bool {
	return r.Created.After(other.Created) || r.Created.Equal(other.Created) && !r.issued
}

func (r CSR) String() string {
	return strings.TrimSuffix(fmt.Sprintf("%s request %s %s: %s", r.Certificate, r.Name, r.Stage, r.Reason), ": ")
}

// ReadCSRs looks up the requests of the nodes that may wait for one. With none, it sends nothing.
func (v *View) ReadCSRs(ctx context.Context) error {
	nodes, _ := v.Nodes()
	unhealthy, found, now := map[string]Node{}, map[string][]CSR{}, time.Now()
	for _, n := range nodes {
		if state := judge(n, now).State; n.Report == nil || state != Healthy && state != Degraded {
			unhealthy[n.Name] = n
		}
	}
	for _, kind := range [][2]string{{Client, certv1.KubeAPIServerClientKubeletSignerName}, {Serving, certv1.KubeletServingSignerName}} {
		latest, err := v.latestCSRs(ctx, kind[1], unhealthy)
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
	v.csrs = found
	return nil
}

// awaits leaves out a request that a node with a current report has given up, or explains itself.
func (n Node) awaits(r CSR, now time.Time) bool {
	return !r.issued && (n.Report == nil || n.reports(r) || slices.ContainsFunc(n.Report.Certificates, func(c Certificate) bool {
		return c.Name == r.Certificate && c.why(now) == "" && now.After(c.RotateAt)
	}))
}

func (n Node) reports(r CSR) bool {
	return slices.ContainsFunc(n.Certificates(), func(c Certificate) bool { return c.Request != "" && c.Request == r.Name })
}

// latestCSRs returns each node's newest request to signer, or the one that its report names.
func (v *View) latestCSRs(ctx context.Context, signer string, nodes map[string]Node) (map[string]CSR, error) {
	if len(nodes) == 0 {
		return nil, nil
	}
	latest := map[string]CSR{}
	return latest, kube.CSRs().On(v.conn, "").Stream("spec.signerName="+signer).Each(ctx, func(object *certv1.CertificateSigningRequest) {
		n, selected := nodes[csrobject.SubjectNode(object)]
		if old, next := latest[n.Name], readCSR(object); selected && (n.reports(next) || !n.reports(old) && next.follows(old)) {
			latest[n.Name] = next
		}
	})
}

func readCSR(object *certv1.CertificateSigningRequest) CSR {
	r := CSR{Name: printable(object.Name), Created: object.CreationTimestamp.UTC(), Stage: "awaits approval", issued: len(object.Status.Certificate) > 0}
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

const (
	// All probes together take at most probeRound.
	probeRound   = time.Minute
	probesAtOnce = 256
	kubeletPort  = 10250
)

var (
	errNotProbed  = errors.New("no answer yet")
	errSelfSigned = errors.New("it is self-signed, and a kubelet never renews that; run certrotor adopt on the node")
)

type probeResult struct {
	certificate *Certificate
	err         error
}

// A kubelet is what a Node's status says of the server on it.
type kubelet struct {
	// host is the address to dial, and port is zero if no kubelet has registered one.
	host  string
	port  int32
	names []string
}

// HasKubelet reports whether a kubelet has registered its port.
func (n Node) HasKubelet() bool { return n.kubelet.port != 0 }

// KubeletAddress is where that listens.
func (n Node) KubeletAddress() string {
	return net.JoinHostPort(n.kubelet.host, fmt.Sprint(cmp.Or(n.kubelet.port, kubeletPort)))
}

// readKubelet prefers an InternalIP.
func readKubelet(object *corev1.Node) kubelet {
	k, addresses := kubelet{port: object.Status.DaemonEndpoints.KubeletEndpoint.Port, names: []string{object.Name}}, object.Status.Addresses
	for _, address := range addresses {
		k.names = append(k.names, address.Address)
	}
	if len(addresses) > 0 {
		k.host = addresses[max(0, slices.IndexFunc(addresses, func(a corev1.NodeAddress) bool { return a.Type == corev1.NodeInternalIP }))].Address
	}
	return k
}

// needsProbe is false for a host that runs no kubelet, and whose agent reports its serving certificate.
func (n Node) needsProbe() bool {
	return n.HasKubelet() || n.Report == nil || !n.Report.keeps(Serving)
}

// Probe reads the certificate that each kubelet serves, by a handshake with its port. That must name
// its node, and be from one of cas or of the kubeconfig's. A node that is not reached before ctx
// ends keeps its earlier result, and without one its probe has failed.
func (v *View) Probe(ctx context.Context, cas CAs) {
	ctx, cancel := context.WithTimeout(ctx, probeRound)
	defer cancel()
	trusted, _ := pemfile.ParseBundle(v.conn.CAs())
	cas = slices.Concat(cas, trusted.Certificates)
	nodes, _ := v.Nodes()
	v.mu.Lock()
	results := make(map[string]probeResult, len(nodes))
	for _, n := range nodes {
		results[n.Name] = v.probes[n.Name]
	}
	v.probes = results
	v.mu.Unlock()
	var probes errgroup.Group
	probes.SetLimit(probesAtOnce)
	for _, n := range nodes {
		if n.needsProbe() && ctx.Err() == nil {
			probes.Go(func() error {
				certificate, err := n.probe(ctx, cas)
				v.mu.Lock()
				defer v.mu.Unlock()
				if err == nil || ctx.Err() == nil {
					results[n.Name] = probeResult{certificate, err}
				}
				return nil
			})
		}
	}
	_ = probes.Wait()
}

func (n Node) probe(ctx context.Context, cas CAs) (*Certificate, error) {
	if n.kubelet.host == "" {
		return nil, errors.New("the Node has no address")
	}
	served, err := chain.Served(ctx, n.KubeletAddress())
	if err != nil {
		return nil, err
	}
	certificate := describeChain(Serving, served, cas)
	if err := n.verify(served, cas); err != nil {
		if certificate.Problem = printable(err.Error()); errors.Is(err, errSelfSigned) {
			certificate.RotateAt = certificate.NotAfter
		}
	} else {
		certificate.NamesAddress = served[0].VerifyHostname(n.kubelet.host) == nil
	}
	return certificate, nil
}

// verify leaves an expiry to the caller, which has the date.
func (n Node) verify(served []*x509.Certificate, cas CAs) error {
	leaf := served[0]
	options := x509.VerifyOptions{
		Roots: chain.Pool(cas), Intermediates: chain.Pool(served[1:]), CurrentTime: earliest(time.Now(), chain.Effective(leaf, served[1:]).NotAfter),
	}
	if _, err := leaf.Verify(options); errors.As(err, new(x509.UnknownAuthorityError)) && chain.IsSelfSigned(served) {
		return errSelfSigned
	} else if err != nil {
		return fmt.Errorf("it does not verify under the CAs of the kubeconfig or of a gate: %w", err)
	}
	if other := names.NodeOf(leaf.Subject); other != "" && other != n.Name {
		return fmt.Errorf("it belongs to the node %q", other)
	}
	if !slices.ContainsFunc(n.kubelet.names, func(name string) bool { return leaf.VerifyHostname(name) == nil }) {
		return errors.New("it names neither the node nor any of its addresses")
	}
	return nil
}
