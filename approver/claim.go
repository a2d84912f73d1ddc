package approver

import (
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/names"
)

const (
	nodeUserPrefix = "system:node:"
	nodesGroup     = "system:nodes"
	maxNodeName    = 253
)

// A claim is what a request asks for. It has a fault if no state of the cluster can justify it.
type claim struct {
	node  string
	fault *verdict
	// A sound claim has addresses if it is for a serving certificate, and else a host.
	addresses []names.Address
	host      *hostClaim
}

// inspect applies the rules that need the request alone.
func (p *policy) inspect(object *certv1.CertificateSigningRequest) claim {
	if object.Spec.SignerName == certv1.KubeAPIServerClientKubeletSignerName {
		return p.inspectClient(object)
	}
	return p.inspectServing(object.Spec)
}

func checkSubject(request *x509.CertificateRequest) *verdict {
	if subject := request.Subject; !slices.Equal(subject.Organization, []string{nodesGroup}) || len(subject.Names) != 2 {
		return denial(wrongSubject, "the subject must hold O=system:nodes, one CN and nothing else")
	}
	return nil
}

func checkUsages(usages []certv1.KeyUsage, purpose certv1.KeyUsage) *verdict {
	rule := "; ask for digital signature and " + string(purpose) + ", and at most key encipherment besides"
	required := []certv1.KeyUsage{certv1.UsageDigitalSignature, purpose}
	for _, usage := range usages {
		if usage != certv1.UsageKeyEncipherment && !slices.Contains(required, usage) {
			return denial(wrongUsages, "the usage "+quote(string(usage))+" is not allowed"+rule)
		}
	}
	for _, usage := range required {
		if !slices.Contains(usages, usage) {
			return denial(wrongUsages, "the usage "+quote(string(usage))+" is missing"+rule)
		}
	}
	return nil
}

func (p *policy) checkLifetime(node string, seconds *int32) *verdict {
	if seconds == nil && p.mayOmitLifetime.has(node) {
		return nil
	} else if seconds == nil {
		return denial(wrongLifetime, "the CSR names no lifetime, so the signer would choose one; "+
			csrobject.LifetimeAdvice(p.maxLifetime)+", or name a kubelet in --max-lifetime-exempt")
	}
	if lifetime := time.Duration(*seconds) * time.Second; lifetime < minLifetime || lifetime > p.maxLifetime {
		return denial(wrongLifetime, fmt.Sprintf("the CSR is for %v; %s, or change --max-lifetime", lifetime, csrobject.LifetimeAdvice(p.maxLifetime)))
	}
	return nil
}
