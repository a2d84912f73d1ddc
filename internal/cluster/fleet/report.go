// Package fleet lets an operator see and renew every node's certificates. All of
// its state is two annotations on each Node: the agent's report, and the
// operator's renew request. docs/formats.md has their format.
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

	"github.com/certrotor/certrotor/internal/chain"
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
	// A report has at most this many CAs and conditions, and a condition's type and reason at most maxWord bytes.
	maxCAs        = 64
	maxConditions = 4
	maxWord       = 40
)

// A Report is a node's own word on its certificates.
type Report struct {
	Version int `json:"v"`
	// Agent differs between two machines, so that even exact clones do not write the same report.
	Agent string `json:"agent,omitempty"`
	// Adopted means that the agent also has the kubelet take up the certificates and the CAs.
	Adopted      bool          `json:"adopted,omitempty"`
	Certificates []Certificate `json:"certificates"`
	// Kubelet is the client or serving certificate that the agent does not keep, from the kubelet's file.
	Kubelet *Certificate `json:"kubelet,omitempty"`
	// CAs has the [KeyID] of each CA that the node verifies the API server with.
	CAs []string `json:"cas,omitempty"`
	// CAEnds has the Unix time at which the node's longest-lived copy of each of them ends.
	CAEnds []int64 `json:"caEnds,omitempty"`
	// Conditions are the agent's that do not hold, the gravest first.
	Conditions []Condition `json:"conditions,omitempty"`
	// Problem is a fault outside the certificates, such as a refused CA bundle.
	Problem string `json:"problem,omitempty"`
	// RenewID is the ID of the latest renew request that the agent has seen. Renewing is true until that is carried out.
	RenewID  string `json:"order,omitempty"`
	Renewing bool   `json:"renewing,omitempty"`
}

// A Condition is something that must hold for a node, and does not.
type Condition struct {
	Type    string `json:"type"`
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
	// Blocking means that the host's programs may not have the certificates that the report describes.
	Blocking bool `json:"blocking,omitempty"`
}

// The types of the conditions that this package adds to the agent's.
const (
	soleAgent    = "SoleAgent"
	kubeletReady = "KubeletReady"
)

func (c Condition) sameKind(other Condition) bool {
	return c.Type == other.Type && c.Reason == other.Reason
}

func (r *Report) isCloned() bool {
	return slices.ContainsFunc(r.Conditions, func(c Condition) bool { return c.Type == soleAgent })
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

	// NamesAddress is set for a probed certificate that verifies at the address that was dialled.
	NamesAddress bool `json:"-"`
}

// encode fits a report into maxSize. It gives up the last of the further certificates, then the last
// CAs, and then the ends of the texts. It changes what r points to.
func (r Report) encode() string {
	const fewestCAs = 16
	r.Version = version
	for textSize := maxText; ; {
		r.limit(textSize)
		var text strings.Builder
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		_ = encoder.Encode(r)
		switch last := len(r.Certificates) - 1; {
		case text.Len() <= maxSize || textSize < 10:
			return strings.TrimSpace(text.String())
		case last > 0 && !r.Certificates[last].isNodes():
			r.Certificates = r.Certificates[:last]
		case len(r.CAs) > fewestCAs:
			r.CAs = r.CAs[:len(r.CAs)-1]
		default:
			textSize /= 2
		}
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
	r.limit(maxText)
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

// limit cuts the lists to their limits and the prose to textSize, and makes every text printable.
func (r *Report) limit(textSize int) {
	r.CAs = r.CAs[:min(len(r.CAs), maxCAs)]
	r.CAEnds = r.CAEnds[:min(len(r.CAEnds), len(r.CAs))]
	r.Conditions = r.Conditions[:min(len(r.Conditions), maxConditions)]
	r.Agent, r.Problem, r.RenewID = cut(r.Agent, maxWord), cut(r.Problem, textSize), printable(r.RenewID)
	for i, id := range r.CAs {
		r.CAs[i] = printable(id)
	}
	for i, c := range r.Conditions {
		r.Conditions[i] = Condition{cut(c.Type, maxWord), cut(c.Reason, maxWord), cut(c.Message, textSize), c.Blocking}
	}
	for i := range r.Certificates {
		r.Certificates[i].limit(textSize)
	}
	if r.Kubelet != nil {
		r.Kubelet.limit(textSize)
	}
}

func (c *Certificate) limit(textSize int) {
	c.Issuer, c.Problem = cut(c.Issuer, textSize), cut(c.Problem, textSize)
	for _, text := range []*string{&c.Name, (*string)(&c.State), (*string)(&c.Cause), &c.Request} {
		*text = printable(*text)
	}
	for i, key := range c.IssuerKeys {
		c.IssuerKeys[i] = printable(key)
	}
}

// printable makes text short, and unable to steer a terminal.
func printable(text string) string { return cut(text, maxText) }

func cut(text string, size int) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	if len(text) > size {
		return strings.ToValidUTF8(text[:size-3], "") + "..."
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

// describeChain describes a certificate that a kubelet keeps. Its leaf comes first.
func describeChain(name string, certs []*x509.Certificate, cas CAs) *Certificate {
	leaf := chain.Effective(certs[0], certs[1:])
	return &Certificate{
		Name: name, NotAfter: leaf.NotAfter.UTC(), Issuer: printable(leaf.Issuer.String()), IssuerKeys: issuerKeys(leaf, slices.Concat(cas, certs[1:])),
		// A kubelet rotates with a tenth of the lifetime left, at the latest.
		RotateAt: leaf.NotAfter.Add(-max(0, leaf.NotAfter.Sub(leaf.NotBefore)) / 10).UTC().Truncate(time.Second),
	}
}

// CAs are the certificates of a bundle.
type CAs []*x509.Certificate

// longestLived returns one copy of each key: the one that ends last.
func (cas CAs) longestLived() (distinct CAs) {
	place := map[string]int{}
	for _, ca := range cas {
		if i, seen := place[KeyID(ca)]; !seen {
			place[KeyID(ca)], distinct = len(distinct), append(distinct, ca)
		} else if ca.NotAfter.After(distinct[i].NotAfter) {
			distinct[i] = ca
		}
	}
	return distinct
}

// asIssuers returns each form in which the CAs can appear among IssuerKeys.
func (cas CAs) asIssuers() (ids []string) {
	for _, ca := range cas {
		ids = append(ids, KeyID(ca))
		if len(ca.SubjectKeyId) > 0 {
			ids = append(ids, declaredID(ca.SubjectKeyId))
		}
	}
	return ids
}

func (c Certificate) issuedBy(issuers []string) bool {
	return slices.ContainsFunc(c.IssuerKeys, func(key string) bool { return slices.Contains(issuers, key) })
}
