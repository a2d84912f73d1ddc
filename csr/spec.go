package csr

import (
	"crypto"
	"crypto/rsa"
	"fmt"
	"math"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

// A Spec says who is to sign a certificate, what for and for how long.
type Spec struct {
	// SignerName is a domain and a path, such as kubernetes.io/kubelet-serving.
	SignerName string
	// Usages may be empty for a built-in signer. Digital signature is always
	// asked for, and key encipherment exactly when the key is RSA.
	Usages []certv1.KeyUsage
	// Lifetime is a wish, of at least ten minutes. Zero leaves it to the signer.
	Lifetime time.Duration
}

// Validate reports what the API server would refuse.
func (s Spec) Validate() error {
	const shortest, longest = 10 * time.Minute, math.MaxInt32 * time.Second
	switch {
	case !csrobject.IsSignerName(s.SignerName):
		return fmt.Errorf("signer name %q is not a domain and a path in lower case, such as %s", s.SignerName, certv1.KubeletServingSignerName)
	case s.Lifetime != 0 && (s.Lifetime < shortest || s.Lifetime > longest):
		return fmt.Errorf("lifetime %v is out of the API's range; ask for 10 minutes to 68 years", s.Lifetime)
	case len(s.purposes()) == 0:
		return fmt.Errorf("signer %q has no default usage; name one, such as %q", s.SignerName, certv1.UsageServerAuth)
	}
	_, _, err := csrobject.Usages(s.Usages)
	return err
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

// UsagesFor returns the usages that a request with this key asks for, sorted.
func (s Spec) UsagesFor(key crypto.PublicKey) []certv1.KeyUsage {
	usages := slices.DeleteFunc(slices.Clone(s.purposes()), func(u certv1.KeyUsage) bool { return u == certv1.UsageKeyEncipherment })
	usages = append(usages, certv1.UsageDigitalSignature)
	if _, isRSA := key.(*rsa.PublicKey); isRSA {
		usages = append(usages, certv1.UsageKeyEncipherment)
	}
	slices.Sort(usages)
	return slices.Compact(usages)
}
