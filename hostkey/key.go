// Package hostkey lets a host prove who it is with a key of its own.
//
// A [Prover] adds a signature by that key to each request for a client
// certificate, and an approver that has pinned the key checks it with [Verify].
// No shared secret can then become the host, and an expired certificate does
// not strand it. docs/formats.md has the format.
package hostkey

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys"
)

// CheckKey reports whether key can be a host key.
func CheckKey(key crypto.PublicKey) error {
	switch key := key.(type) {
	case ed25519.PublicKey:
		return nil
	case *ecdsa.PublicKey:
		if key.Params().BitSize >= 256 {
			return nil
		}
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); 2048 <= bits && bits <= 8192 {
			return nil
		}
	}
	return errors.New("a host key must be Ed25519, ECDSA P-256 or stronger, or RSA of 2048 to 8192 bits")
}

// Load reads a private key in PEM or in OpenSSH's format, such as /etc/ssh/ssh_host_ed25519_key.
// On Windows it refuses a key that other users can read, and a folder that they can change.
func Load(path string) (crypto.Signer, error) {
	data, err := pemfile.ReadFile(path)
	if err := cmp.Or(disk.CheckFolder(filepath.Dir(path)), err, disk.CheckKeyFile(path)); err != nil {
		return nil, fmt.Errorf("host key: %w", err)
	}
	contents, err := pemfile.ParseWith(openSSH{}, data)
	switch {
	case err != nil:
	case len(contents.Keys) == 0:
		err = errors.New("it holds no private key; name the key itself, not its .pub file or a certificate")
	case len(contents.Keys) > 1:
		err = errors.New("it holds several private keys; keep one")
	default:
		err = CheckKey(contents.Keys[0].Public())
	}
	if err != nil {
		return nil, fmt.Errorf("host key %s: %w", path, err)
	}
	return contents.Keys[0], nil
}

// LoadOrCreate is like [Load], but first makes an ECDSA P-256 key if there is no file.
// It never replaces a file, so callers that race get the same key.
func LoadOrCreate(path string) (crypto.Signer, error) {
	if key, err := Load(path); !errors.Is(err, fs.ErrNotExist) {
		return key, err
	}
	if err := create(path); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("make the host key %s: %w", path, err)
	}
	return Load(path)
}

func create(path string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	text, err := pemfile.EncodeKey(key)
	if err != nil {
		return err
	}
	if err := disk.MkdirAllMasked(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return disk.Writer{}.WriteNew(path, text, 0o600)
}

// openSSH decodes the one block that pemfile does not. Nothing else of the Provider is called.
type openSSH struct{ keys.Provider }

func (openSSH) Decode(block *pem.Block) (crypto.Signer, error) {
	if block.Type != "OPENSSH PRIVATE KEY" {
		return nil, errors.ErrUnsupported
	}
	key, err := ssh.ParseRawPrivateKey(pem.EncodeToMemory(block))
	if errors.As(err, new(*ssh.PassphraseMissingError)) {
		return nil, errors.New("the key has a passphrase; remove it with: ssh-keygen -p -N '' -f FILE")
	}
	signer, ok := key.(crypto.Signer)
	if err != nil || !ok {
		return nil, errors.New("the key is damaged, or is not an Ed25519, ECDSA or RSA key")
	}
	return signer, nil
}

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
