// Package secret keeps a certificate in a kubernetes.io/tls Secret, for an agent
// in a pod with no disk. Replicas can share the Secret: they make one request
// between them, and all serve its result.
package secret

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/store/internal/format"
)

// TakeOverAnnotation, with the value "true", lets a Store replace a pair that something else
// has put in the Secret. It goes with that pair.
const TakeOverAnnotation = "certrotor.io/take-over"

// Client is the part of the API that a Store needs. A clientset's CoreV1().Secrets(namespace) is one.
type Client interface {
	Get(context.Context, string, metav1.GetOptions) (*corev1.Secret, error)
	List(context.Context, metav1.ListOptions) (*corev1.SecretList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
	Create(context.Context, *corev1.Secret, metav1.CreateOptions) (*corev1.Secret, error)
	Update(context.Context, *corev1.Secret, metav1.UpdateOptions) (*corev1.Secret, error)
}

// Config names a Secret, which need not exist.
type Config struct {
	Client Client
	Name   string
	// Keys encodes and decodes keys that are not plain ones. Give it the manager's Config.Keys.
	Keys keys.Provider
	// Labels and Annotations go on the Secret, beside those that others have set.
	Labels, Annotations map[string]string
	// CAs, if set, returns the PEM for ca.crt. While that is nil, the Secret keeps what it has.
	CAs func() []byte
}

// A Store is a manager's Store. A write fails with [store.ErrConflict] unless
// the Secret is as this Store last read or wrote it.
type Store struct {
	config Config
	// busy is held through a call to the API. A mutex would stop the clock of testing/synctest.
	busy chan struct{}
	// seen is nil if there was no Secret.
	seen     *corev1.Secret
	firstCAs atomic.Pointer[[]byte]
}

// New checks config, and sends nothing.
func New(config Config) (*Store, error) {
	if config.Client == nil {
		return nil, errors.New("the Secret store needs a client")
	}
	if len(validation.IsDNS1123Subdomain(config.Name)) > 0 {
		return nil, fmt.Errorf("%q cannot be the name of a Secret; use lower-case letters, digits, dashes and dots", config.Name)
	}
	if err := CheckMetadata(config.Labels, config.Annotations); err != nil {
		return nil, err
	}
	return &Store{config: config, busy: make(chan struct{}, 1)}, nil
}

// CheckMetadata reports the labels and annotations that the API server would refuse.
func CheckMetadata(labels, annotations map[string]string) error {
	path := field.NewPath("secret")
	return append(metavalidation.ValidateLabels(labels, path.Child("labels")), apivalidation.ValidateAnnotations(annotations, path.Child("annotations"))...).ToAggregate()
}

func (s *Store) lock() (unlock func()) {
	s.busy <- struct{}{}
	return func() { <-s.busy }
}

// LoadContext reads the Secret. One that is missing is empty.
// One with a pair that no Store wrote gives [store.ErrForeign], and is not written to.
func (s *Store) LoadContext(ctx context.Context) (store.State, error) {
	defer s.lock()()
	found, err := s.config.Client.Get(ctx, s.config.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		s.seen = nil
		return store.State{}, nil
	}
	var state store.State
	if err == nil {
		err = checkOurs(found)
	}
	if err == nil {
		state, err = s.decode(found.Data)
	}
	if err != nil {
		return store.State{}, fmt.Errorf("read the Secret %s: %w", s.config.Name, err)
	}
	s.seen = found
	s.firstCAs.CompareAndSwap(nil, new(found.Data[caKey]))
	return state, nil
}

// FirstCAs returns the ca.crt that the Secret had when it was first read, or nil.
func (s *Store) FirstCAs() []byte { return *cmp.Or(s.firstCAs.Load(), new([]byte)) }

// SaveContext replaces tls.crt and tls.key.
func (s *Store) SaveContext(ctx context.Context, entry store.Entry) error {
	return s.write(ctx, func(next *corev1.Secret) error {
		delete(next.Annotations, TakeOverAnnotation)
		return s.putEntry(next.Data, entry)
	})
}

// SavePendingContext replaces the pending request. Nil removes it.
func (s *Store) SavePendingContext(ctx context.Context, pending *store.Pending) error {
	return s.write(ctx, func(next *corev1.Secret) error { return s.putPending(next.Data, pending) })
}

// Refresh writes the Secret if it lacks the labels, the annotations or the CAs of the Config, which every other write sets too.
func (s *Store) Refresh(ctx context.Context) error {
	unlock := s.lock()
	seen := s.seen
	unlock()
	if seen == nil {
		return fmt.Errorf("the Secret %s has not been written yet", s.config.Name)
	}
	next := seen.DeepCopy()
	if s.decorate(next); maps.Equal(next.Labels, seen.Labels) && maps.Equal(next.Annotations, seen.Annotations) && maps.EqualFunc(next.Data, seen.Data, bytes.Equal) {
		return nil
	}
	return s.write(ctx, func(*corev1.Secret) error { return nil })
}

func (s *Store) decorate(next *corev1.Secret) {
	if next.Data == nil {
		next.Data = data{corev1.TLSCertKey: {}, corev1.TLSPrivateKeyKey: {}} // The type requires both.
	}
	for key, value := range s.config.Labels {
		metav1.SetMetaDataLabel(&next.ObjectMeta, key, value)
	}
	for key, value := range s.config.Annotations {
		metav1.SetMetaDataAnnotation(&next.ObjectMeta, key, value)
	}
	if s.config.CAs != nil {
		if cas := s.config.CAs(); cas != nil {
			next.Data[caKey] = cas
		}
	}
}

// Load is [Store.LoadContext] without a context.
func (s *Store) Load() (store.State, error) { return s.LoadContext(context.Background()) }

// Save is [Store.SaveContext] without a context.
func (s *Store) Save(entry store.Entry) error { return s.SaveContext(context.Background(), entry) }

// SavePending is [Store.SavePendingContext] without a context.
func (s *Store) SavePending(pending *store.Pending) error {
	return s.SavePendingContext(context.Background(), pending)
}

func (s *Store) write(ctx context.Context, edit func(*corev1.Secret) error) error {
	defer s.lock()()
	next := cmp.Or(s.seen.DeepCopy(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: s.config.Name}, Type: corev1.SecretTypeTLS})
	s.decorate(next)
	err := edit(next)
	if err == nil && s.seen == nil {
		next, err = s.config.Client.Create(ctx, next, metav1.CreateOptions{})
	} else if err == nil {
		next, err = s.config.Client.Update(ctx, next, metav1.UpdateOptions{})
	}
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) && s.seen != nil {
		err = store.ErrConflict
	}
	if err != nil {
		return fmt.Errorf("write the Secret %s: %w", s.config.Name, err)
	}
	s.seen = next
	return nil
}

// Watch calls changed when someone else has changed the Secret, until ctx ends.
// While the watch fails, it does so at each new try.
func (s *Store) Watch(ctx context.Context, changed func()) {
	stream := listwatch.Stream[*corev1.Secret, *corev1.SecretList]{API: s.config.Client, FieldSelector: listwatch.ByName(s.config.Name)}
	for found, err := range stream.One(ctx) {
		if err != nil || !s.hasSeen(found) {
			changed()
		}
	}
}

func (s *Store) hasSeen(found *corev1.Secret) bool {
	defer s.lock()()
	return found == s.seen || found != nil && s.seen != nil && found.ResourceVersion == s.seen.ResourceVersion
}

// The note stands apart, so that tls.crt and tls.key are plain PEM for any reader.
const (
	caKey      = "ca.crt"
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
	d[noteKey], err = format.Note{Received: entry.Received, Signer: entry.Signer, Requested: entry.Requested, GainedNoTime: entry.GainedNoTime, SHA256: fingerprint(entry.Pair.Certificate[0])}.Line()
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
	return &store.Entry{Pair: pair, Received: note.Received, Signer: note.Signer, Requested: note.Requested, GainedNoTime: note.GainedNoTime}, nil
}

func fingerprint(der []byte) string { return fmt.Sprintf("%x", sha256.Sum256(der)) }
