// Package format is certrotor/v1: what the stores keep beside a certificate and its key.
package format

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys"
)

// noteMark starts a line that other programs skip as text between PEM blocks.
const noteMark = "# certrotor/v1 "

// A Note says how a certificate or a pending key came about.
type Note struct {
	Received     time.Time `json:"received,omitzero"`
	Signer       string    `json:"signer,omitempty"`
	Requested    []string  `json:"requested,omitempty"`
	GainedNoTime bool      `json:"gainedNoTime,omitempty"`
	// SHA256 ties a note that is kept apart from its certificate to that certificate.
	SHA256  string    `json:"sha256,omitempty"`
	Request string    `json:"request,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	// LifetimeLimit is in nanoseconds.
	LifetimeLimit time.Duration `json:"lifetimeLimit,omitzero"`
}

// Line returns the note as one line of text.
func (n Note) Line() ([]byte, error) {
	n.Received, n.Since = n.Received.UTC(), n.Since.UTC()
	text, err := json.Marshal(n)
	// Escaped dashes keep a name from ever looking like a PEM marker.
	return []byte(noteMark + strings.ReplaceAll(string(text), "--", `-\u002d`) + "\n"), err
}

// FindNote returns the zero Note if there is none that can be read: the key matters more.
func FindNote(lines ...string) Note {
	for _, line := range lines {
		var n Note
		text, marked := strings.CutPrefix(line, noteMark)
		if err := json.Unmarshal([]byte(text), &n); marked && err == nil {
			return n
		}
	}
	return Note{}
}

// EncodePair refuses a pair that could not be loaded again.
func EncodePair(provider keys.Provider, pair *tls.Certificate) (chain, key []byte, err error) {
	if pair == nil || len(pair.Certificate) == 0 {
		return nil, nil, errors.New("the entry has no certificate")
	}
	leaf, err := x509.ParseCertificate(pair.Certificate[0])
	if err != nil {
		return nil, nil, err
	}
	if key, ok := pair.PrivateKey.(crypto.Signer); !ok || !pemfile.SameKey(leaf.PublicKey, key.Public()) {
		return nil, nil, errors.New("the entry's key does not match its certificate")
	}
	key, err = pemfile.EncodeKeyWith(provider, pair.PrivateKey)
	return pemfile.EncodeCertificates(pair.Certificate...), key, err
}

// ErrNoPending is about a pending request that lacks a part.
var ErrNoPending = errors.New("it has no key or names no request")

// EncodePending puts the note before the key, so that text that is cut short cannot lose the note and still load.
func EncodePending(provider keys.Provider, key crypto.Signer, note Note) ([]byte, error) {
	if key == nil || note.Request == "" {
		return nil, fmt.Errorf("the pending request: %w", ErrNoPending)
	}
	line, noteErr := note.Line()
	block, keyErr := pemfile.EncodeKeyWith(provider, key)
	return slices.Concat(line, block), errors.Join(noteErr, keyErr)
}

// DecodePending is the inverse of [EncodePending].
func DecodePending(provider keys.Provider, data []byte) (crypto.Signer, Note, error) {
	contents, err := pemfile.ParseWith(provider, data)
	if err != nil {
		return nil, Note{}, err
	}
	note := FindNote(contents.Text...)
	if len(contents.Keys) == 0 || note.Request == "" {
		return nil, Note{}, ErrNoPending
	}
	return contents.Keys[0], note, nil
}

// IsDamage reports whether err says that content is of no use to any reader.
func IsDamage(err error) bool {
	_, malformed := errors.AsType[*pemfile.FormatError](err)
	return malformed || errors.Is(err, ErrNoPending)
}
