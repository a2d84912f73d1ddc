package hostkey

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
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

// An SSH host key also signs SSH sessions. OpenSSH's SSHSIG format, with a
// namespace of ours, keeps either kind of signature from passing as the other.
const (
	sshsigMagic   = "SSHSIG"
	sshsigVersion = 1
	namespace     = "certrotor-host-proof"
	hashName      = "sha512"
)

// An sshsig is what follows the magic in a signature, as in OpenSSH's PROTOCOL.sshsig.
type sshsig struct {
	Version   uint32
	PublicKey []byte
	Namespace string
	Reserved  string
	Hash      string
	Signature []byte
}

func encodeSignature(key ssh.PublicKey, signature ssh.Signature) []byte {
	return append([]byte(sshsigMagic), ssh.Marshal(sshsig{
		Version: sshsigVersion, PublicKey: key.Marshal(), Namespace: namespace, Hash: hashName,
		Signature: ssh.Marshal(ssh.Signature{Format: signature.Format, Blob: signature.Blob}),
	})...)
}

func signedData(message []byte) []byte {
	digest := sha512.Sum512(message)
	return append([]byte(sshsigMagic), ssh.Marshal(struct {
		Namespace, Reserved, Hash string
		Digest                    []byte
	}{namespace, "", hashName, digest[:]})...)
}

// algorithm is the one signature algorithm for each kind of key. An RSA key's default would use SHA-1.
func algorithm(key ssh.PublicKey) string {
	if key.Type() == ssh.KeyAlgoRSA {
		return ssh.KeyAlgoRSASHA512
	}
	return key.Type()
}

func sign(key crypto.Signer, message []byte) ([]byte, error) {
	if err := CheckKey(key.Public()); err != nil {
		return nil, err
	}
	signer, err := ssh.NewSignerFromSigner(key)
	if err != nil {
		return nil, err
	}
	signature, err := signer.(ssh.AlgorithmSigner).SignWithAlgorithm(rand.Reader, signedData(message), algorithm(signer.PublicKey()))
	if err != nil {
		return nil, err
	}
	return encodeSignature(signer.PublicKey(), *signature), nil
}

// verify returns the key that signed message.
func verify(blob, message []byte) (ssh.PublicKey, error) {
	var envelope sshsig
	var signature ssh.Signature
	envelopeErr := ssh.Unmarshal(bytes.TrimPrefix(blob, []byte(sshsigMagic)), &envelope)
	if err := ssh.Unmarshal(envelope.Signature, &signature); envelopeErr != nil || err != nil {
		return nil, errors.New("the proof is not an SSHSIG signature")
	}
	key, err := ssh.ParsePublicKey(envelope.PublicKey)
	if err != nil {
		return nil, errors.New("the proof's key is damaged")
	}
	plain, ok := key.(ssh.CryptoPublicKey)
	if !ok {
		return nil, CheckKey(nil)
	}
	if err := CheckKey(plain.CryptoPublicKey()); err != nil {
		return nil, err
	}
	if signature.Format != algorithm(key) || !bytes.Equal(blob, encodeSignature(key, signature)) {
		return nil, errors.New("the proof has another SSHSIG version, namespace or algorithm")
	}
	if key.Verify(signedData(message), &signature) != nil {
		return nil, errors.New("the proof's signature is not for this request")
	}
	return key, nil
}
