package csr

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

// A Spec says who is to sign a certificate, what for and for how long.
type Spec struct {
	// SignerName is a domain and a path, such as kubernetes.io/kubelet-serving.
	SignerName string
	// Usages may be empty for a built-in signer. Digital signature is added, and
	// key encipherment exactly when the key is RSA, unless ExactUsages is set.
	Usages []certv1.KeyUsage
	// ExactUsages asks for Usages as they are, for an approver that compares the set.
	ExactUsages bool
	// Lifetime is the one to ask for, of at least ten minutes. Zero leaves it to the signer.
	Lifetime time.Duration

	// Labels and Annotations go on the request object, for approvers to select on.
	// Other ones make another request, so keep them the same across restarts.
	Labels, Annotations map[string]string
	// NamePrefix starts the object's name, as a GenerateName would, and a hash follows it.
	// The default is "certrotor-" and the common name.
	NamePrefix string
}

// Validate reports what the API server would refuse.
func (s Spec) Validate() error {
	const shortest, longest = 10 * time.Minute, math.MaxInt32 * time.Second
	if err := csrobject.CheckSignerName(s.SignerName); err != nil {
		return err
	}
	switch {
	case s.Lifetime != 0 && (s.Lifetime < shortest || s.Lifetime > longest):
		return fmt.Errorf("lifetime %v is out of the API's range; ask for 10 minutes to 68 years", s.Lifetime)
	case s.ExactUsages && len(s.Usages) == 0:
		return errors.New("exact usages are asked for, but none is named")
	case len(validation.IsDNS1123Subdomain(s.NamePrefix+strings.Repeat("0", 2*hashBytes))) > 0:
		return fmt.Errorf("the name prefix %q cannot start an object's name; use up to 237 lower-case letters, digits, dashes and dots", s.NamePrefix)
	case len(s.purposes()) == 0:
		return fmt.Errorf("signer %q has no default usage; name one, such as %q", s.SignerName, certv1.UsageServerAuth)
	}
	_, _, err := csrobject.Usages(s.Usages)
	problems := append(metavalidation.ValidateLabels(s.Labels, field.NewPath("labels")),
		apivalidation.ValidateAnnotations(s.Annotations, field.NewPath("annotations"))...)
	return errors.Join(err, problems.ToAggregate())
}

func (s Spec) purposes() []certv1.KeyUsage {
	switch {
	case len(s.Usages) > 0:
		return s.Usages
	case s.SignerName == certv1.KubeletServingSignerName:
		return []certv1.KeyUsage{certv1.UsageServerAuth}
	case s.SignerName == certv1.KubeAPIServerClientKubeletSignerName || s.SignerName == certv1.KubeAPIServerClientSignerName:
		return []certv1.KeyUsage{certv1.UsageClientAuth}
	}
	return nil
}

// UsagesFor returns the usages that a request with this key asks for, each once.
// They are sorted, unless they are exact.
func (s Spec) UsagesFor(key crypto.PublicKey) []certv1.KeyUsage {
	if s.ExactUsages {
		var usages []certv1.KeyUsage
		for _, usage := range s.Usages {
			if !slices.Contains(usages, usage) { // The API refuses a repeat.
				usages = append(usages, usage)
			}
		}
		return usages
	}
	usages := slices.DeleteFunc(slices.Clone(s.purposes()), func(u certv1.KeyUsage) bool { return u == certv1.UsageKeyEncipherment })
	usages = append(usages, certv1.UsageDigitalSignature)
	if _, isRSA := key.(*rsa.PublicKey); isRSA {
		usages = append(usages, certv1.UsageKeyEncipherment)
	}
	slices.Sort(usages)
	return slices.Compact(usages)
}

// A KeyType is an algorithm and a size. The zero KeyType means P256.
type KeyType string

// The key types.
const (
	P256    KeyType = "p256"
	P384    KeyType = "p384"
	RSA2048 KeyType = "rsa2048"
	RSA3072 KeyType = "rsa3072"
	RSA4096 KeyType = "rsa4096"
	Ed25519 KeyType = "ed25519"
)

// Validate reports an error for an unknown KeyType.
func (t KeyType) Validate() error {
	switch t {
	case "", P256, P384, RSA2048, RSA3072, RSA4096, Ed25519:
		return nil
	}
	return fmt.Errorf("key type %q is unknown; use p256, p384, rsa2048, rsa3072, rsa4096 or ed25519", string(t))
}

// Generate returns a new key.
func (t KeyType) Generate() (crypto.Signer, error) {
	switch t {
	case "", P256:
		return ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	case P384:
		return ecdsa.GenerateKey(elliptic.P384(), rand.Reader)
	case RSA2048:
		return rsa.GenerateKey(rand.Reader, 2048)
	case RSA3072:
		return rsa.GenerateKey(rand.Reader, 3072)
	case RSA4096:
		return rsa.GenerateKey(rand.Reader, 4096)
	case Ed25519:
		_, key, err := ed25519.GenerateKey(rand.Reader)
		return key, err
	}
	return nil, t.Validate()
}
