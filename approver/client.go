package approver

import (
	"cmp"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/hosts/pin"
)

// maxSkew is how far a proof's time may be from the request's creation.
const maxSkew = 5 * time.Minute

// A hostClaim is the evidence in a request for a client certificate.
type hostClaim struct {
	// key and fingerprint are zero without a proof.
	key         ssh.PublicKey
	fingerprint string
	cluster     string
	// The requester may be the node itself, or hold a bootstrap token.
	isSelf, isBootstrapper bool
}

func (p *policy) inspectClient(object *certv1.CertificateSigningRequest) claim {
	spec := object.Spec
	_, afterRequest := pem.Decode(spec.Request)
	request, fault := parseRequest(spec.Request[:len(spec.Request)-len(afterRequest)])
	if fault != nil {
		return claim{fault: fault}
	}
	user := request.Subject.CommonName
	node, isNode := strings.CutPrefix(user, nodeUserPrefix)
	if !isNode || len(validation.IsDNS1123Subdomain(node)) > 0 {
		return claim{fault: denial(wrongSubject, "the common name "+quote(user)+" is not system:node: and a Node's name in lower case")}
	}
	host := &hostClaim{
		isSelf:         spec.Username == user && slices.Contains(spec.Groups, nodesGroup),
		isBootstrapper: slices.Contains(spec.Groups, "system:bootstrappers"),
	}
	proof, proofFault := checkProof(object)
	if proof.Key != nil {
		host.key, host.fingerprint, host.cluster = proof.Key, ssh.FingerprintSHA256(proof.Key), proof.Cluster
	}
	return claim{node: node, host: host, fault: cmp.Or(
		checkSubject(request),
		checkUsages(spec.Usages, certv1.UsageClientAuth),
		p.checkLifetime(spec.ExpirationSeconds),
		checkExtensions(request, certv1.UsageClientAuth),
		proofFault,
	)}
}

// checkProof goes by the request's creation and not by the present, so that an approver that is late still agrees.
func checkProof(object *certv1.CertificateSigningRequest) (hostkey.Proof, *verdict) {
	proof, err := hostkey.Verify(object)
	switch skew := proof.Time.Sub(object.CreationTimestamp.Time).Abs(); {
	case errors.Is(err, hostkey.ErrNoProof):
	case err != nil:
		return proof, denial(badProof, err.Error())
	case skew > maxSkew:
		return proof, denial(staleProof, fmt.Sprintf("the proof is dated %v from the request's creation, and %v is allowed; sign with the API server's time", skew, maxSkew))
	}
	return proof, nil
}

// judgeClient gives the verdict on a sound claim to be a node.
func (p *policy) judgeClient(node string, host *hostClaim, cluster *inventory) *verdict {
	pinned, hasPin := cluster.pins[node]
	revocation, isRevoked := cluster.revoked[node]
	admit := func(replace bool) string {
		return "if the host's own key is " + host.fingerprint + ", admit it with: " + pin.AddCommand(node, host.fingerprint, replace)
	}
	switch {
	case host.key != nil && host.cluster != cluster.id:
		return denial(wrongCluster, "the proof is for the cluster "+quote(host.cluster)+", and this is "+quote(cluster.id)+"; give the host this cluster's kubeconfig")
	case isRevoked && (host.key == nil || slices.Contains(revocation.Fingerprints, host.fingerprint)):
		return revokedVerdict(node)
	case isRevoked:
		return waiting(hostRevoked, "", "host "+node+" is revoked, and this is another key; "+admit(true))
	case hasPin && pinned.Err != nil:
		return waiting(pinUnreadable, "", "the pin of host "+node+" cannot be read: "+pinned.Err.Error())
	case hasPin && host.key == nil:
		return denial(proofMissing, "host "+node+" is pinned, and the request has no proof; run its agent with --host-key")
	case hasPin && !slices.Contains(pinned.Fingerprints, host.fingerprint):
		return waiting(hostKeyMismatch, "", "host "+node+" is pinned to another key; "+admit(true))
	case hasPin:
		return approval(hostKeyPinned, "host "+node+" proved its pinned key "+host.fingerprint)
	case host.key == nil:
		return p.judgeWithoutProof(node, host)
	case !p.firstUse || cluster.has(node) && !host.isSelf:
		return waiting(hostNotPinned, "", "host "+node+" has no pin; "+admit(false))
	case cmp.Or(cluster.keyHolders[host.fingerprint], node) != node:
		return waiting(hostKeyInUse, "", "the key "+host.fingerprint+" is pinned for host "+cluster.keyHolders[host.fingerprint]+
			", so either could pose as the other; give host "+node+" a key of its own")
	}
	return &verdict{pinKey, cause{reason: firstUse}, "host " + node + " is the first to prove a key for its name: " + host.fingerprint}
}

// judgeWithoutProof does for chosen names what kube-controller-manager does for all.
func (p *policy) judgeWithoutProof(node string, host *hostClaim) *verdict {
	if p.plainKubelets != nil && p.plainKubelets.MatchString(node) && (host.isSelf || host.isBootstrapper) {
		return approval(plainKubelet, node+" has no pin, matches --plain-kubelets, and asks as itself or with a bootstrap token")
	}
	return waiting(proofMissing, "", "the request for "+node+" has no proof; run its agent with --host-key, or name it in --plain-kubelets")
}

func revokedVerdict(node string) *verdict {
	return denial(hostRevoked, "host "+quote(node)+" is revoked")
}
