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
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
)

// maxSkew is how far a proof's time may be from the request's creation.
const maxSkew = 5 * time.Minute

// A parsedHost is the evidence in a request for a client certificate.
type parsedHost struct {
	// key and fingerprint are zero without a proof.
	key         ssh.PublicKey
	fingerprint string
	cluster     string
	// The requester may be the node itself, or hold a bootstrap token.
	isSelf, isBootstrapper bool
	// presented is the ID of the certificate with which the node itself filed the CSR, if the API server tells.
	presented string
}

func (p *policy) inspectClient(object *certv1.CertificateSigningRequest) parsedCSR {
	spec := object.Spec
	_, afterRequest := pem.Decode(spec.Request)
	request, fault := parseRequest(spec.Request[:len(spec.Request)-len(afterRequest)])
	if fault != nil {
		return parsedCSR{fault: fault}
	}
	user := request.Subject.CommonName
	node, isNode := strings.CutPrefix(user, names.NodeUser)
	if !isNode || len(validation.IsDNS1123Subdomain(node)) > 0 {
		return parsedCSR{fault: denial(wrongSubject, "the common name "+quote(user)+" is not system:node: and a Node's name in lower case")}
	}
	host := &parsedHost{
		isSelf:         spec.Username == user && slices.Contains(spec.Groups, nodesGroup),
		isBootstrapper: slices.Contains(spec.Groups, "system:bootstrappers"),
	}
	if host.isSelf {
		host.presented = pin.Presented(object)
	}
	proof, proofFault := checkProof(object)
	if proof.Key != nil {
		host.key, host.fingerprint, host.cluster = proof.Key, ssh.FingerprintSHA256(proof.Key), proof.Cluster
	}
	return parsedCSR{node: node, host: host, fault: cmp.Or(
		checkSubject(request),
		checkUsages(spec.Usages, certv1.UsageClientAuth),
		p.checkLifetime(node, spec.ExpirationSeconds),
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

// judgeClient gives the verdict on a sound CSR to be a node.
func (p *policy) judgeClient(node string, host *parsedHost, cluster *inventory) *verdict {
	pinned, hasPin := cluster.pins[node]
	revokedWith, keyIsRevoked := cluster.revokedKeys[host.fingerprint]
	switch {
	case host.key != nil && host.cluster != cluster.id:
		return denial(wrongCluster, "the proof is for the cluster "+quote(host.cluster)+", and this is "+quote(cluster.id)+"; give the host this cluster's kubeconfig")
	case keyIsRevoked:
		return denial(hostRevoked, "the key "+host.fingerprint+" was revoked with host "+quote(revokedWith))
	case cluster.revoked.Blocks(node) && host.key == nil:
		return revokedVerdict(node)
	case cluster.revoked.Blocks(node):
		return waiting(hostRevoked, "", "host "+node+" is revoked, and this is another key; "+host.admitAdvice(node, true))
	case cluster.revoked.Reuses(node) && !p.listsSuccessors:
		return waiting(hostRevoked, "", "the name "+node+" had an earlier host, so a certificate could not write; give the approver Hosts.Roles")
	case !hasPin:
		return p.judgeUnpinned(node, host, cluster)
	case pinned.Err != nil:
		return waiting(pinUnreadable, "", "the pin of host "+node+" cannot be read: "+pinned.Err.Error())
	case host.key == nil:
		return denial(proofMissing, "host "+node+" is pinned, and the request has no proof; run its agent with --host-key")
	case !slices.Contains(pinned.Fingerprints, host.fingerprint):
		return waiting(hostKeyMismatch, "", "host "+node+" is pinned to another key; "+host.admitAdvice(node, true))
	}
	return approval(hostKeyPinned, "host "+node+" proved its pinned key "+host.fingerprint)
}

func (p *policy) judgeUnpinned(node string, host *parsedHost, cluster *inventory) *verdict {
	exists, isPlain := cluster.has(node), p.plainKubelets.has(node)
	mayPin := host.key != nil && p.firstUse && (host.isSelf || !exists) && !slices.Contains(cluster.revoked[node].Retired, host.fingerprint)
	holder := cmp.Or(cluster.keyHolders[host.fingerprint], node)
	switch {
	case mayPin && holder == node:
		return &verdict{pinKey, cause{reason: firstUse}, "host " + node + " is the first to prove a key for its name: " + host.fingerprint}
	case host.isSelf && isPlain:
		return approval(plainKubelet, node+" has no pin, matches --plain-kubelets, and asks as itself")
	case host.isSelf && exists && !p.requireKeys:
		return approval(selfRenewal, "Node "+node+" has no pin, and renews its own certificate")
	case mayPin:
		return waiting(hostKeyInUse, "", "the key "+host.fingerprint+" is pinned for host "+holder+
			", so either could pose as the other; give host "+node+" a key of its own")
	case host.key != nil:
		return waiting(hostNotPinned, "", "host "+node+" has no pin; "+host.admitAdvice(node, false))
	case !host.isBootstrapper || !isPlain:
		return waiting(proofMissing, "", "the request for "+node+" has no proof; run its agent with --host-key, or name it in --plain-kubelets")
	case cluster.nodes[node].ready || exists && p.firstUse:
		// Under --first-use, the token's holder would go on to pin a key of its own.
		return waiting(nodeExists, "", "a bootstrap token asks to become Node "+node+", which may still be running; if it is not, delete that Node")
	}
	return approval(plainKubelet, node+" has no pin, matches --plain-kubelets, and asks with a bootstrap token")
}

func (h *parsedHost) admitAdvice(node string, replace bool) string {
	return "if the host's own key is " + h.fingerprint + ", admit it with: " + pin.AddCommand(node, h.fingerprint, replace)
}

func revokedVerdict(node string) *verdict {
	return denial(hostRevoked, "host "+quote(node)+" is revoked")
}
