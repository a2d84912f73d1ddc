// Package fleet lets an operator see and renew every node's certificates. All of
// its state is two annotations on each Node: the agent's report, and the
// operator's renew request. docs/fleet.md has their format.
package fleet

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/certrotor/certrotor/manager"
)

// The annotations.
const (
	ReportAnnotation = "certrotor.io/report"
	RenewAnnotation  = "certrotor.io/renew"
)

// The names of a node's own two certificates.
const (
	Client  = "client"
	Serving = "serving"
)

const (
	version = 1
	// maxSize bounds an annotation, and maxText each text in it, in bytes.
	maxSize = 4096
	maxText = 300
	maxCAs  = 64
)

// A Report is a node's own word on its certificates.
type Report struct {
	Version      int           `json:"v"`
	Certificates []Certificate `json:"certificates"`
	// CAs has the [KeyID] of each CA that the node verifies the API server with.
	CAs []string `json:"cas,omitempty"`
	// Problem is a fault outside the certificates, such as a refused CA bundle.
	Problem string `json:"problem,omitempty"`
	// RenewID is the ID of the latest renew request that the agent has seen. Renewing is true until that is carried out.
	RenewID  string `json:"order,omitempty"`
	Renewing bool   `json:"renewing,omitempty"`
}

// A Certificate has no dates and no issuer while the node has none.
type Certificate struct {
	Name     string    `json:"name"`
	NotAfter time.Time `json:"notAfter,omitzero"`
	RotateAt time.Time `json:"rotateAt,omitzero"`
	Issuer   string    `json:"issuer,omitempty"`
	// IssuerKeys names the keys above the certificate, nearest first.
	IssuerKeys []string `json:"issuerKeys,omitempty"`

	State   manager.State `json:"state,omitempty"`
	Cause   manager.Cause `json:"cause,omitempty"`
	Problem string        `json:"problem,omitempty"`
	// Request has had no answer from Since on.
	Request string    `json:"request,omitempty"`
	Since   time.Time `json:"since,omitzero"`
}

// encode leaves out the last certificates of a report that would be too long.
func (r Report) encode() string {
	r.Version, r.CAs = version, r.CAs[:min(len(r.CAs), maxCAs)]
	r.makePrintable()
	for {
		var text strings.Builder
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(r)
		if text.Len() <= maxSize || len(r.Certificates) == 0 {
			return strings.TrimSpace(text.String())
		}
		r.Certificates = r.Certificates[:len(r.Certificates)-1]
	}
}

func parseReport(text string) (*Report, error) {
	var r Report
	if err := decode(text, &r); err != nil {
		return nil, err
	}
	// Go reads some dates that it cannot write, and one would spoil the JSON of the whole fleet.
	if _, err := json.Marshal(r); err != nil {
		return nil, errors.New("it has an impossible date")
	}
	r.makePrintable()
	for i, c := range r.Certificates {
		if slices.ContainsFunc(r.Certificates[:i], func(other Certificate) bool { return other.Name == c.Name }) {
			return nil, errors.New("it has one certificate twice")
		}
	}
	if len(r.Certificates) == 0 {
		return nil, errors.New("it has no certificate")
	}
	return &r, nil
}

func decode[T Report | renewRequest](text string, into *T) error {
	if len(text) > maxSize {
		return fmt.Errorf("it is longer than %d bytes", maxSize)
	}
	var head struct{ V int }
	headErr, err := json.Unmarshal([]byte(text), &head), json.Unmarshal([]byte(text), into)
	switch {
	case headErr == nil && head.V > version:
		return fmt.Errorf("it has version %d, which takes a newer certrotor", head.V)
	case head.V != version || err != nil:
		return errors.New("it is damaged")
	}
	return nil
}

func (r *Report) makePrintable() {
	texts := []*string{&r.Problem, &r.RenewID}
	addAll := func(list []string) {
		for i := range list {
			texts = append(texts, &list[i])
		}
	}
	addAll(r.CAs)
	for i := range r.Certificates {
		c := &r.Certificates[i]
		texts = append(texts, &c.Name, &c.Issuer, (*string)(&c.State), (*string)(&c.Cause), &c.Problem, &c.Request)
		addAll(c.IssuerKeys)
	}
	for _, text := range texts {
		*text = printable(*text)
	}
}

// printable makes text short, and unable to steer a terminal.
func printable(text string) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	if len(text) > maxText {
		return strings.ToValidUTF8(text[:maxText-3], "") + "..."
	}
	return text
}

func (c Certificate) isNodes() bool { return c.Name == Client || c.Name == Serving }

// A renewRequest asks an agent to replace its node's two certificates, once.
type renewRequest struct {
	Version int    `json:"v"`
	ID      string `json:"id"`
	// UnlessIssuedBy spares a certificate that has one of these among its IssuerKeys.
	UnlessIssuedBy []string `json:"unlessIssuedBy,omitempty"`
}

// parseRenewRequest returns the zero renew request for text that is none.
func parseRenewRequest(text string) (o renewRequest) {
	if text == "" {
		return o
	}
	if err := decode(text, &o); err != nil {
		return renewRequest{}
	}
	o.ID = printable(o.ID)
	return o
}

// KeyID tells CAs apart, since a new one often has the old one's name. It is
// the start of the SHA-256 of the public key.
func KeyID(ca *x509.Certificate) string {
	sum := sha256.Sum256(ca.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:10])
}

// declaredID stands in for the KeyID of an issuer whose certificate the node does not have.
func declaredID(keyIdentifier []byte) string {
	return "id:" + hex.EncodeToString(keyIdentifier[:min(len(keyIdentifier), 32)])
}

// issuerKeys follows the signatures up from leaf, as far as the known certificates go.
func issuerKeys(leaf *x509.Certificate, known []*x509.Certificate) (keys []string) {
	const longestPath = 4
	for child := leaf; len(keys) < longestPath; {
		i := slices.IndexFunc(known, func(parent *x509.Certificate) bool {
			return bytes.Equal(child.RawIssuer, parent.RawSubject) && child.CheckSignatureFrom(parent) == nil
		})
		if i < 0 && len(child.AuthorityKeyId) > 0 {
			return append(keys, declaredID(child.AuthorityKeyId))
		}
		if i < 0 || slices.Contains(keys, KeyID(known[i])) {
			break
		}
		child, keys = known[i], append(keys, KeyID(known[i]))
	}
	return keys
}

// CAs are the certificates of a file that the operator names.
type CAs []*x509.Certificate

func (cas CAs) keyIDs() (ids []string) {
	for _, ca := range cas {
		ids = append(ids, KeyID(ca))
	}
	return ids
}

// asIssuers returns each form in which the CAs can appear among IssuerKeys.
func (cas CAs) asIssuers() []string {
	ids := cas.keyIDs()
	for _, ca := range cas {
		if len(ca.SubjectKeyId) > 0 {
			ids = append(ids, declaredID(ca.SubjectKeyId))
		}
	}
	return ids
}

func (c Certificate) issuedBy(issuers []string) bool {
	return slices.ContainsFunc(c.IssuerKeys, func(key string) bool { return slices.Contains(issuers, key) })
}
