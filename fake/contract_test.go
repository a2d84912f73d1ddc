package fake_test

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

type object = certv1.CertificateSigningRequest

// requestAPI is what the fake's client has in common with the generated one.
type requestAPI interface {
	csr.Client
	Get(context.Context, string, metav1.GetOptions) (*object, error)
	Delete(context.Context, string, metav1.DeleteOptions) error
	UpdateApproval(context.Context, string, *object, metav1.UpdateOptions) (*object, error)
}

// A party to the contract is a cluster. It signs for two hours, from five minutes ago,
// and by itself approves only the client requests of kubelets.
type party struct {
	// requestAPI acts as the user admin.
	requestAPI
	roots        *x509.CertPool
	setAddresses func(node string, addresses ...string)
	bootstrap    *rest.Config
	// nodesReadEachOther holds before Kubernetes 1.32.
	nodesReadEachOther bool
}

// runContract has what both the fake and a real control plane must do. The e2e tag adds the real one.
func runContract(t *testing.T, p party) {
	for name, clause := range map[string]func(*testing.T){
		"create": p.create, "refuse": p.refuse, "select": p.selectByField, "watch": p.watch,
		"conditions": p.conditions, "sign": p.sign, "fail": p.fail, "identities": p.identities,
	} {
		t.Run(name, clause)
	}
}

func TestContractWithTheFake(t *testing.T) {
	cluster := fake.New(fake.Config{Lifetime: 2 * time.Hour, Backdate: 5 * time.Minute, Decide: func(request *object) fake.Verdict {
		if request.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName {
			return fake.Approved
		}
		return fake.Pending
	}})
	server := cluster.Serve(nil)
	defer server.Close()
	bootstrap := testpki.Must(clientcmd.RESTConfigFromKubeConfig(server.BootstrapKubeconfig()))
	bootstrap.Dial = server.Dial
	runContract(t, party{requestAPI: cluster.CSRs(), roots: cluster.Roots(), setAddresses: cluster.SetAddresses, bootstrap: bootstrap})
}

func nodeSubject() pkix.Name {
	return pkix.Name{CommonName: "system:node:node-1", Organization: []string{"system:nodes"}}
}

func encode(template x509.CertificateRequest) []byte {
	der := testpki.Must(x509.CreateCertificateRequest(rand.Reader, &template, testpki.NewKey()))
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
}

// draft returns a good serving request with a new name.
func draft() *object {
	return &object{ObjectMeta: metav1.ObjectMeta{Name: strings.ToLower(rand.Text())}, Spec: certv1.CertificateSigningRequestSpec{
		SignerName: certv1.KubeletServingSignerName, Usages: []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth},
		Request: encode(x509.CertificateRequest{Subject: nodeSubject(), DNSNames: []string{"a.test"}}),
	}}
}

func (p party) file(t *testing.T, request *object) *object {
	t.Helper()
	created, err := p.Create(t.Context(), request, metav1.CreateOptions{})
	wantReason(t, "create", err, "")
	return created
}

// decide replaces the conditions of a request.
func (p party) decide(t *testing.T, request *object, kinds ...certv1.RequestConditionType) (*object, error) {
	request = request.DeepCopy()
	request.Status.Conditions = nil
	for _, kind := range kinds {
		request.Status.Conditions = append(request.Status.Conditions, certv1.CertificateSigningRequestCondition{Type: kind, Status: corev1.ConditionTrue})
	}
	return p.UpdateApproval(t.Context(), request.Name, request, metav1.UpdateOptions{})
}

// wantReason wants no error if the reason is empty.
func wantReason(t *testing.T, what string, err error, reason metav1.StatusReason) {
	t.Helper()
	if apierrors.ReasonForError(err) != reason || reason == "" && err != nil {
		t.Fatalf("%s: got %v, want %q", what, err, reason)
	}
}

// next returns the next event, or the zero Event when the watch ends.
func next(t *testing.T, watcher watch.Interface) watch.Event {
	t.Helper()
	select {
	case event := <-watcher.ResultChan():
		return event
	case <-time.After(time.Minute):
		t.Fatal("no event")
		return watch.Event{}
	}
}
