package deliver

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// The files have the names that cert-manager gives them.
const (
	CertName, KeyName            = "tls.crt", "tls.key"
	CAName                       = "ca.crt"
	combinedName                 = "tls-combined.pem"
	keystoreName, truststoreName = "keystore.p12", "truststore.p12"
)

func allNames() []string {
	return []string{KeyName, CertName, CAName, combinedName, keystoreName, truststoreName}
}

// Names returns the files that Dir gets.
func (c Config) Names() []string {
	unwanted := map[string]bool{CAName: c.CAs == nil, combinedName: !c.Combined, keystoreName: c.PasswordFile == "", truststoreName: c.PasswordFile == "" || c.CAs == nil}
	return slices.DeleteFunc(allNames(), func(name string) bool { return unwanted[name] })
}

func hasKey(name string) bool { return name == KeyName || name == combinedName || name == keystoreName }

// A content is all that the files are made from. It never changes.
type content struct {
	pair *tls.Certificate
	// cas is PEM.
	cas      []byte
	password string
}

func (c *content) equal(other *content) bool {
	return other != nil && c.pair == other.pair && bytes.Equal(c.cas, other.cas) && c.password == other.password
}

// digest gives no way to guess the password, since it covers the key too.
func (c *content) digest(key []byte) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%x %x %x %x", key, c.pair.Certificate, c.cas, c.password)))
}

// encode takes the pair's key as PEM. The PKCS #12 files differ at each call.
func (c *content) encode(name string, key []byte) ([]byte, error) {
	switch certs := pemfile.EncodeCertificates(c.pair.Certificate...); name {
	case KeyName:
		return key, nil
	case CertName:
		return certs, nil
	case CAName:
		return c.cas, nil
	case combinedName:
		return slices.Concat(key, certs), nil
	case keystoreName:
		return pkcs12.Modern2023.Encode(c.pair.PrivateKey, c.pair.Leaf, chain.Intermediates(c.pair), c.password)
	}
	bundle, err := pemfile.ParseBundle(c.cas)
	if err != nil {
		return nil, err
	}
	// Java keeps one entry for each alias, and two CAs may share a subject.
	var entries []pkcs12.TrustStoreEntry
	for _, ca := range bundle.Certificates {
		entries = append(entries, pkcs12.TrustStoreEntry{Cert: ca, FriendlyName: "ca-" + digest(ca.Raw)})
	}
	return pkcs12.Modern2023.EncodeTrustStoreEntries(entries, c.password)
}

func readPassword(path string) (string, error) {
	text, err := pemfile.ReadText(path)
	switch text = strings.TrimRight(text, "\r\n"); {
	case err != nil:
		return "", fmt.Errorf("the password: %w", err)
	case strings.TrimSpace(text) == "":
		err = errors.New("it is empty, and Java opens no keystore without a password")
	case text != strings.TrimSpace(text):
		err = errors.New("the password starts or ends with a space; remove that")
	case strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r >= unicode.MaxASCII }):
		err = errors.New("it must have one line of printable ASCII, since Java takes no other password")
	default:
		return text, nil
	}
	return "", fmt.Errorf("%s: %w", path, err)
}
