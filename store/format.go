package store

import (
	"crypto"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// noteMark starts the one line of certrotor's own in a file. Other programs
// skip it as text between PEM blocks. It stands before the key, so that a file
// that is cut short cannot lose the note and still load.
const noteMark = "# certrotor/v1 "

type note struct {
	Received  time.Time `json:"received,omitzero"`
	Signer    string    `json:"signer,omitempty"`
	Requested []string  `json:"requested,omitempty"`
	Request   string    `json:"request,omitempty"`
	Since     time.Time `json:"since,omitzero"`
}

func (n note) line() ([]byte, error) {
	text, err := json.Marshal(n)
	// Escaped dashes keep a name from ever looking like a PEM marker.
	return []byte(noteMark + strings.ReplaceAll(string(text), "--", `-\u002d`) + "\n"), err
}

// findNote returns the zero note if there is none that can be read: the key matters more.
func findNote(lines []string) note {
	for _, line := range lines {
		var n note
		if text, ok := strings.CutPrefix(line, noteMark); ok && json.Unmarshal([]byte(text), &n) == nil {
			return n
		}
	}
	return note{}
}

func encodeEntry(entry Entry) ([]byte, error) {
	if entry.Pair == nil || len(entry.Pair.Certificate) == 0 {
		return nil, errors.New("the entry has no certificate")
	}
	leaf, err := x509.ParseCertificate(entry.Pair.Certificate[0])
	if err != nil {
		return nil, err
	}
	if key, ok := entry.Pair.PrivateKey.(crypto.Signer); !ok || !pemfile.SameKey(leaf.PublicKey, key.Public()) {
		return nil, errors.New("the entry's key does not match its certificate")
	}
	line, noteErr := note{Received: entry.Received.UTC(), Signer: entry.Signer, Requested: entry.Requested}.line()
	key, keyErr := pemfile.EncodeKey(entry.Pair.PrivateKey)
	return slices.Concat(pemfile.EncodeCertificates(entry.Pair.Certificate...), line, key), errors.Join(noteErr, keyErr)
}

func readEntry(path string) (*Entry, error) {
	contents, err := pemfile.Load(path)
	if err != nil {
		return nil, err
	}
	pair, err := contents.Pair()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	n := findNote(contents.Text)
	return &Entry{Pair: pair, Received: n.Received, Signer: n.Signer, Requested: n.Requested}, nil
}

func encodePending(pending Pending) ([]byte, error) {
	if pending.Key == nil || pending.Name == "" {
		return nil, fmt.Errorf("the pending request: %w", errNoPending)
	}
	line, noteErr := note{Request: pending.Name, Since: pending.Since.UTC()}.line()
	key, keyErr := pemfile.EncodeKey(pending.Key)
	return slices.Concat(line, key), errors.Join(noteErr, keyErr)
}

var errNoPending = errors.New("it has no key or names no request")

func readPending(path string) (*Pending, error) {
	contents, err := pemfile.Load(path)
	if err != nil {
		return nil, err
	}
	n := findNote(contents.Text)
	if len(contents.Keys) == 0 || n.Request == "" {
		return nil, fmt.Errorf("%s: %w", path, errNoPending)
	}
	return &Pending{Key: contents.Keys[0], Name: n.Request, Since: n.Since}, nil
}
