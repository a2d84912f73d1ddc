package approver

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
)

const (
	minRSABits = 2048
	// Go's TLS clients, the API server among them, refuse a larger key.
	maxRSABits   = 8192
	minCurveBits = 256
)

// parseRequest returns a request with a sound key, which that key has signed.
func parseRequest(text []byte) (*x509.CertificateRequest, *verdict) {
	block, _ := pem.Decode(text)
	// Of several blocks, a signer might read another than the one that was judged.
	if block == nil || block.Type != "CERTIFICATE REQUEST" || bytes.Count(text, []byte("-----BEGIN")) != 1 {
		return nil, denial(malformedRequest, "spec.request must hold exactly one PEM block, a CERTIFICATE REQUEST")
	}
	request, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil {
		return nil, denial(malformedRequest, "spec.request is not a PKCS #10 request: "+quote(err.Error()))
	}
	if fault := checkKey(request); fault != nil {
		return nil, fault
	}
	return request, checkSignature(request)
}

func checkKey(request *x509.CertificateRequest) *verdict {
	kind := "of an unsupported kind"
	switch key := request.PublicKey.(type) {
	case ed25519.PublicKey:
		return nil
	case *ecdsa.PublicKey:
		if key.Params().BitSize >= minCurveBits {
			return nil
		}
		kind = "ECDSA " + key.Params().Name
	case *rsa.PublicKey:
		if bits := key.N.BitLen(); minRSABits <= bits && bits <= maxRSABits {
			return nil
		}
		kind = fmt.Sprint("RSA-", key.N.BitLen())
	}
	return denial(weakKey, fmt.Sprintf("the key is %s; use ECDSA P-256 or stronger, Ed25519, or RSA of %d to %d bits",
		kind, minRSABits, maxRSABits))
}

func checkSignature(request *x509.CertificateRequest) *verdict {
	switch algorithm := request.SignatureAlgorithm; {
	case algorithm == x509.SHA1WithRSA || algorithm == x509.ECDSAWithSHA1 || algorithm == x509.MD5WithRSA:
		return denial(badSignature, "the request is signed with "+algorithm.String()+"; sign it with SHA-256 or stronger")
	case request.CheckSignature() != nil:
		return denial(badSignature, "the signature does not verify; sign the request with the key that it names")
	}
	return nil
}
