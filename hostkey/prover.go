package hostkey

import (
	"context"
	"crypto"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/keys"
)

// The reasons for a denial that a host can correct in its next request.
const (
	// WrongCluster means that the proof names another cluster than the approver's.
	WrongCluster = "WrongCluster"
	// StaleProof means that the proof's time is too far from the API server's.
	StaleProof = "StaleProof"
)

// A Prover signs requests with a host's key.
type Prover struct {
	// Key is required. It need not be exportable.
	Key crypto.Signer
	// Cluster is required, and returns the UID of the namespace kube-system.
	// Unlike a CA or a URL, that never changes. See also [ClusterID].
	Cluster func(context.Context) (string, error)
	// Now should give the API server's time, as from its Date header. Nil is the host's clock.
	Now func() time.Time
}

// Wrap returns a client that adds a proof to each request that it creates.
// The proof enters neither a request's name nor the comparison that resumes it.
func (p Prover) Wrap(client csr.Client) csr.Client {
	if p.Now == nil {
		p.Now = time.Now
	}
	return provingClient{client, p}
}

type provingClient struct {
	csr.Client
	prover Prover
}

func (c provingClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	if c.prover.Key == nil || c.prover.Cluster == nil {
		return nil, errors.New("a Prover needs a Key and a Cluster")
	}
	if err := keys.Check(c.prover.Key); err != nil {
		return nil, fmt.Errorf("the host key: %w", err)
	}
	cluster, err := c.prover.Cluster(ctx)
	if err != nil {
		return nil, fmt.Errorf("learn the cluster's ID for the host's proof: %w", err)
	}
	request = request.DeepCopy()
	if request.Spec.Request, err = prove(c.prover.Key, request, cluster, c.prover.Now()); err != nil {
		return nil, err
	}
	created, err := c.Client.Create(ctx, request, options)
	if apierrors.IsAlreadyExists(err) {
		if err := c.checkResumable(ctx, request.Name); err != nil {
			return nil, err
		}
	}
	return created, err
}

// checkResumable gives up a pending request from before the host had this key, which no pin could admit.
func (c provingClient) checkResumable(ctx context.Context, name string) error {
	own, err := ssh.NewPublicKey(c.prover.Key.Public())
	if err != nil {
		return err
	}
	list, err := c.List(ctx, metav1.ListOptions{FieldSelector: listwatch.ByName(name)})
	if err != nil {
		return err
	}
	for _, found := range list.Items {
		if found.Name != name || csrobject.IsDecided(&found) {
			continue
		}
		if proof, err := Verify(&found); err != nil || ssh.FingerprintSHA256(proof.Key) != ssh.FingerprintSHA256(own) {
			return &csr.Error{Request: name, Outcome: csr.Foreign, Message: "it has no proof by this host key"}
		}
	}
	return nil
}

// ClusterExtension names the extension of a kubeconfig's cluster whose field "uid" is the cluster's ID.
const ClusterExtension = "certrotor.io/cluster"

// ClusterID returns the ID that "certrotor hosts kubeconfig" wrote into a
// kubeconfig's cluster, which saves a request. It is empty if there is none.
func ClusterID(cluster *clientcmdapi.Cluster) string {
	var extension struct{ UID string }
	if raw, ok := cluster.Extensions[ClusterExtension].(*runtime.Unknown); ok {
		_ = json.Unmarshal(raw.Raw, &extension)
	}
	return extension.UID
}
