package bundle

import (
	"bytes"
	"encoding/pem"
	"slices"
	"strings"
	"unicode"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// isClean reports whether data can be copied as it is: it holds certificates
// and remarks alone, and Go's own reader, which the kubelet uses, finds them all.
func isClean(data []byte, contents pemfile.Contents) bool {
	if contents.Skipped > 0 || bytes.HasPrefix(data, []byte("\ufeff")) || slices.ContainsFunc(contents.Text, mayBeKey) {
		return false
	}
	for _, cert := range contents.Certificates {
		var block *pem.Block
		block, data = pem.Decode(data)
		if !IsCertificate(block) || !bytes.Equal(block.Bytes, cert.Raw) {
			return false
		}
	}
	return true
}

// IsCertificate applies the test of [x509.CertPool.AppendCertsFromPEM].
func IsCertificate(block *pem.Block) bool {
	return block != nil && block.Type == "CERTIFICATE" && len(block.Headers) == 0
}

// mayBeKey reports whether a line outside the blocks could be part of a key in
// base64 or hex. The shortest, 32 bytes, takes 43 characters.
func mayBeKey(line string) bool {
	if strings.Contains(strings.ToLower(line), "fingerprint") {
		line = strings.ReplaceAll(line, ":", " ")
	}
	run := 0
	for _, r := range line {
		switch {
		case r == '-' || r == '_':
			// These are in a JSON web key, but also in a ruler.
		case unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("+/:", r):
			run++
		default:
			run = 0
		}
		if run == 32 {
			return true
		}
	}
	return false
}
