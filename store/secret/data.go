package secret

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/store/internal/format"
)

// The note stands apart, so that tls.crt and tls.key are plain PEM for any reader.
const (
	noteKey    = "certrotor-note"
	pendingKey = "certrotor-pending.key"
)

type data = map[string][]byte

func (s *Store) putEntry(d data, entry store.Entry) error {
	chain, key, err := format.EncodePair(s.config.Keys, entry.Pair)
	if err != nil {
		return err
	}
	d[corev1.TLSCertKey], d[corev1.TLSPrivateKeyKey] = chain, key
	d[noteKey], err = format.Note{Received: entry.Received, Signer: entry.Signer, Requested: entry.Requested, SHA256: fingerprint(entry.Pair.Certificate[0])}.Line()
	return err
}

func (s *Store) putPending(d data, pending *store.Pending) (err error) {
	delete(d, pendingKey)
	if pending != nil {
		d[pendingKey], err = format.EncodePending(s.config.Keys, pending.Key, format.Note{Request: pending.Name, Since: pending.Since, LifetimeLimit: pending.LifetimeLimit})
	}
	return err
}

// checkOurs refuses a pair that no note vouches for. Beside a note, what has no certificate at all is damage.
func checkOurs(found *corev1.Secret) error {
	d := found.Data
	note := format.FindNote(string(d[noteKey]))
	contents, _ := pemfile.ParseBundle(d[corev1.TLSCertKey])
	switch {
	case len(bytes.TrimSpace(d[corev1.TLSCertKey]))+len(bytes.TrimSpace(d[corev1.TLSPrivateKeyKey])) == 0,
		found.Annotations[TakeOverAnnotation] == "true",
		note.SHA256 != "" && len(contents.Certificates) == 0,
		slices.ContainsFunc(contents.Certificates, func(c *x509.Certificate) bool { return fingerprint(c.Raw) == note.SHA256 }):
		return nil
	}
	return fmt.Errorf("%w; name another Secret, or give up that key with: kubectl -n %s annotate secret %s %s=true",
		store.ErrForeign, found.Namespace, found.Name, TakeOverAnnotation)
}

// decode passes over a damaged pair, and over a damaged pending key, which costs one request at most.
func (s *Store) decode(d data) (store.State, error) {
	current, err := s.entry(d)
	state := store.State{Current: current}
	if format.IsDamage(err) {
		state.Damage = fmt.Errorf("the pair in the Secret %s: %w", s.config.Name, err)
	} else if err != nil {
		return store.State{}, err
	}
	key, note, err := format.DecodePending(s.config.Keys, d[pendingKey])
	if err == nil {
		state.Pending = &store.Pending{Key: key, Name: note.Request, Since: note.Since, LifetimeLimit: note.LifetimeLimit}
	} else if !format.IsDamage(err) {
		return store.State{}, fmt.Errorf("%s: %w", pendingKey, err)
	}
	return state, nil
}

func (s *Store) entry(d data) (*store.Entry, error) {
	if len(d[corev1.TLSCertKey])+len(d[corev1.TLSPrivateKeyKey]) == 0 {
		return nil, nil
	}
	pair, err := pemfile.ParsePair(s.config.Keys, d[corev1.TLSCertKey], d[corev1.TLSPrivateKeyKey])
	if err != nil {
		return nil, err
	}
	note := format.FindNote(string(d[noteKey]))
	if note.SHA256 != fingerprint(pair.Certificate[0]) {
		return nil, nil // It is being taken over.
	}
	return &store.Entry{Pair: pair, Received: note.Received, Signer: note.Signer, Requested: note.Requested}, nil
}

func fingerprint(der []byte) string { return fmt.Sprintf("%x", sha256.Sum256(der)) }
