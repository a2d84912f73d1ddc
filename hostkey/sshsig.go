package hostkey

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/sha512"
	"errors"

	"golang.org/x/crypto/ssh"
)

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
