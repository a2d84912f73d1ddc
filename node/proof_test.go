package node_test

import (
	"crypto"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

type skewedClock time.Duration

func (c skewedClock) Now() time.Time                  { return time.Now().Add(time.Duration(c)) }
func (c skewedClock) Since(t time.Time) time.Duration { return c.Now().Sub(t) }

// requireProofs gives the host a key, and the cluster a clock and an approver that checks proofs.
func (h *host) requireProofs(clock skewedClock) {
	h.config.HostKey = testpki.NewKey()
	id := h.cluster.ID()
	h.configure(fake.Config{Clock: clock, Decide: func(request *certv1.CertificateSigningRequest) fake.Verdict {
		proof, err := hostkey.Verify(request)
		switch {
		case (err == nil) != (request.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName):
			h.Errorf("a request to %s: %v", request.Spec.SignerName, err)
		case err == nil && proof.Cluster != id:
			return h.denyLater(request, hostkey.WrongCluster)
		case err == nil && clock.Since(proof.Time).Abs() > 5*time.Minute:
			return h.denyLater(request, hostkey.StaleProof)
		}
		return fake.ApproveAll(request)
	}})
}

func (h *host) nameCluster(id string) {
	h.edit(h.config.BootstrapKubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
		cluster.Extensions[hostkey.ClusterExtension] = &runtime.Unknown{Raw: []byte(`{"uid":"` + id + `"}`)}
	})
}

func (h *host) denyLater(request *certv1.CertificateSigningRequest, reason string) fake.Verdict {
	denied := request.DeepCopy()
	denied.Status.Conditions = []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateDenied, Status: "True", Reason: reason}}
	time.AfterFunc(time.Millisecond, func() {
		testpki.Must(h.cluster.CSRs().UpdateApproval(h.Context(), denied.Name, denied, metav1.UpdateOptions{}))
	})
	return fake.Pending
}

func TestAHostWithAWrongClockGetsAndRenewsItsCertificates(t *testing.T) {
	for skew, wantClient := range map[time.Duration]int{0: 1, 30 * time.Hour: 2, -30 * time.Hour: 2} {
		t.Run(skew.String(), func(t *testing.T) {
			onHost(t, func(h *host) {
				h.requireProofs(skewedClock(skew))
				h.nameCluster(h.cluster.ID())
				h.boot()
				h.pass(20 * time.Second)
				h.check(h.Ready())
				h.wantRequests(wantClient, 1)
				h.pass(lifetime)
				h.check(h.readNode(h.RESTConfig()))
				h.wantRequests(wantClient+1, 2)
				h.stop()
				h.pass(365 * 24 * time.Hour)
				h.boot()
				h.pass(20 * time.Second)
				h.check(h.Ready())
			})
		})
	}
}

func TestAWrongClusterIDIsCorrected(t *testing.T) {
	onHost(t, func(h *host) {
		h.requireProofs(0)
		h.nameCluster("rebuilt-since")
		h.boot()
		h.pass(20 * time.Second)
		h.Client().Renew()
		h.pass(time.Second)
		h.wantRequests(3, 1)
		h.wantText(string(testfiles.Read(h.config.Kubeconfig)), hostkey.ClusterExtension)
	})
}

// A device keeps its keys, and hands out numbers.
type device struct {
	mu   sync.Mutex
	keys []*deviceKey
}

type deviceKey struct{ crypto.Signer }

func (d *device) Generate() (crypto.Signer, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.keys = append(d.keys, &deviceKey{testpki.NewKey()})
	return d.keys[len(d.keys)-1], nil
}

func (d *device) Encode(key crypto.Signer) (*pem.Block, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return &pem.Block{Type: "DEVICE PRIVATE KEY", Bytes: []byte{byte(slices.Index(d.keys, key.(*deviceKey)))}}, nil
}

func (d *device) Decode(block *pem.Block) (crypto.Signer, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if block.Type != "DEVICE PRIVATE KEY" {
		return nil, fmt.Errorf("%s: %w", block.Type, errors.ErrUnsupported)
	}
	return d.keys[block.Bytes[0]], nil
}

func TestKeysThatCannotBeExported(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Keys = new(device)
		h.boot()
		h.boot()
		h.Client().Renew()
		h.pass(time.Minute)
		h.check(h.readNode(h.RESTConfig()))
		h.wantRequests(2, 1)
		h.wantText(string(testfiles.Read(h.clientFile())), "DEVICE PRIVATE KEY")
		if h.wantText(string(testfiles.Read(h.config.Kubeconfig)), h.clientFile()); h.log.Count("wrote the kubeconfig") != 1 {
			h.Errorf("wrote the kubeconfig %d times", h.log.Count("wrote the kubeconfig"))
		}
	})
}
