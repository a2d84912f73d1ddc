package hostkey

import (
	"bytes"
	"crypto"
	"crypto/sha256"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	certv1 "k8s.io/api/certificates/v1"
)

const (
	blockType = "CERTROTOR HOST PROOF"
	version   = "1"
	// maxProofSize has room for RSA-8192.
	maxProofSize = 4 << 10
)

// ErrNoProof is from [Verify], for a request with nothing after its PKCS #10 block.
var ErrNoProof = errors.New("the request has no proof")

// A Proof says that the holder of Key made a request, for a cluster and at a time of its own choice.
type Proof struct {
	Key ssh.PublicKey
	// Cluster is the UID of the namespace kube-system.
	Cluster string
	Time    time.Time
}

// Verify returns the proof in request, if that was signed for exactly this request.
// Whether its key, its cluster and its time will do is for the caller to judge.
func Verify(request *certv1.CertificateSigningRequest) (Proof, error) {
	pkcs10, rest := pem.Decode(request.Spec.Request)
	switch {
	case pkcs10 == nil || len(bytes.TrimSpace(rest)) == 0:
		return Proof{}, ErrNoProof
	case len(rest) > maxProofSize:
		return Proof{}, errors.New("what follows the request is larger than a proof's 4 KiB")
	}
	block, _ := pem.Decode(rest)
	if block == nil || block.Type != blockType || block.Headers["Version"] != version {
		return Proof{}, errors.New("what follows the request is not a " + blockType + " block of version " + version)
	}
	at, err := time.Parse(time.RFC3339, block.Headers["Time"])
	proof := Proof{Cluster: block.Headers["Cluster"], Time: at}
	// With one spelling, every byte of a proof is either fixed or signed.
	if err != nil || !isClusterID(proof.Cluster) || !bytes.Equal(rest, proof.encode(block.Bytes)) {
		return Proof{}, errors.New("the proof is not in its canonical form")
	}
	if proof.Key, err = verify(block.Bytes, proof.message(request, pkcs10.Bytes)); err != nil {
		return Proof{}, err
	}
	return proof, nil
}

// prove returns spec.request with a proof after it.
func prove(key crypto.Signer, request *certv1.CertificateSigningRequest, cluster string, at time.Time) ([]byte, error) {
	pkcs10, _ := pem.Decode(request.Spec.Request)
	switch {
	case pkcs10 == nil || request.Name == "":
		return nil, errors.New("a proof needs a request with a name and a PKCS #10 block")
	case !isClusterID(cluster):
		return nil, fmt.Errorf("%.80q is not the UID of a cluster", cluster)
	}
	proof := Proof{Cluster: cluster, Time: at}
	signature, err := sign(key, proof.message(request, pkcs10.Bytes))
	if err != nil {
		return nil, fmt.Errorf("sign with the host key: %w", err)
	}
	return append(pem.EncodeToMemory(pkcs10), proof.encode(signature)...), nil
}

// message is what the host key signs. The name comes last, because it alone can hold a line break.
func (p Proof) message(request *certv1.CertificateSigningRequest, pkcs10 []byte) []byte {
	return fmt.Appendf(nil, "certrotor host proof %s\ncluster %s\ntime %s\nsigner %s\nrequest %x\nname %s\n",
		version, p.Cluster, p.timestamp(), request.Spec.SignerName, sha256.Sum256(pkcs10), request.Name)
}

func (p Proof) encode(signature []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{
		Type: blockType, Bytes: signature,
		Headers: map[string]string{"Cluster": p.Cluster, "Time": p.timestamp(), "Version": version},
	})
}

func (p Proof) timestamp() string { return p.Time.UTC().Format(time.RFC3339) }

func isClusterID(text string) bool {
	return text != "" && len(text) <= 64 && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}
