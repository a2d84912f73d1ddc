// Package reload follows key pairs and CA pools in files that something else
// writes, such as a mounted Secret, and makes TLS configurations that use
// whatever is current at each handshake.
//
// A change is live within a second. A replacement that is half written,
// mismatched, empty, missing or expired is reported, and the last good one stays.
//
// # Changes
//
// File events show most changes. A poll every five seconds finds the rest, as on a network mount.
// The kubelet never updates a subPath mount, so mount the whole Secret. A writer that pauses for
// more than 40 ms after a whole block can put part of a chain or a bundle into use. One that renames cannot.
//
// A bundle with a damaged block is refused whole, so that it never loses one CA unnoticed. A CA that Go
// cannot parse is logged and left out. A pair that is not valid yet is taken when its time comes.
//
// # Formats
//
// Files are PEM of at most 4 MiB, with any text around the blocks, in UTF-8 or in UTF-16 with a byte-order mark.
// One file may have both the chain and the key. Keys are RSA, ECDSA or Ed25519, in PKCS #1, PKCS #8 or SEC 1.
// Convert DER, PKCS #7, PKCS #12 and encrypted keys with openssl first.
package reload

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
)

// Status is a snapshot of a [KeyPair] or a [Pool].
type Status struct {
	// LoadedAt is when the content in use was read. It is zero while there is none.
	LoadedAt time.Time
	// NotAfter is the expiry of the certificate or its first intermediate to expire, or of the pool's longest-lived CA.
	NotAfter time.Time
	// Err says why the files cannot be used as they are now, or is nil.
	Err error
	// Loads counts the contents taken into use, the first included.
	Loads uint64
	// Failures counts the faults. One that lasts counts once.
	Failures uint64
}

// A follower holds the last good content of some files.
type follower[T any] struct {
	what  string
	paths []string
	poll  time.Duration
	log   *slog.Logger
	// read returns held itself if the files hold nothing new.
	read func(held *T) (next *T, notAfter time.Time, err error)

	fault   retry.Fault
	value   latest.Value[T]
	status  latest.Value[Status]
	running atomic.Bool
}

// open reads the files for the first time. It fails only where waiting would not help.
func (f *follower[T]) open(poll time.Duration, log *slog.Logger) error {
	if poll < 0 {
		return errors.New("reload: Poll is negative")
	}
	f.poll, f.log = cmp.Or(poll, filewatch.DefaultPoll), cmp.Or(log, slog.Default()).With("file", f.paths[0])
	f.status.Store(new(Status))
	status := f.refresh()
	if pemfile.IsForeign(status.Err) {
		return status.Err
	}
	return nil
}

func (f *follower[T]) refresh() Status {
	status, held := *f.status.Load(), f.value.Load()
	next, notAfter, err := f.read(held)
	switch {
	case err != nil:
		next = held
	case next != held:
		status.LoadedAt, status.NotAfter = time.Now(), notAfter
		status.Loads++
	}
	if f.fault.IsNew(err) {
		status.Failures++
	}
	status.Err = err
	f.value.Store(next)
	f.status.Store(&status)
	return status
}

func (f *follower[T]) run(ctx context.Context) error {
	if !f.running.CompareAndSwap(false, true) {
		return errors.New("reload: Run is already running")
	} else if len(f.paths) == 0 {
		<-ctx.Done()
		return nil
	}
	defer f.running.Store(false)
	var reported Status
	for range filewatch.Wakeups(ctx, f.poll, f.paths...) {
		status := f.refresh()
		f.report(reported, status)
		reported = status
	}
	return nil
}

func (f *follower[T]) report(before, now Status) {
	switch {
	case now.Err == nil && now.Loads != before.Loads:
		f.log.Info("loaded the "+f.what, "expires", now.NotAfter)
	case now.Err == nil && before.Err != nil:
		f.log.Info("the files hold the " + f.what + " in use again")
	case now.Err == nil || now.Failures == before.Failures:
	case now.Loads == 0:
		f.log.Error("waiting for a usable "+f.what, "error", now.Err)
	default:
		f.log.Warn("keeping the last good "+f.what, "error", now.Err)
	}
}

// current is for handshakes, which must fail without a value.
func (f *follower[T]) current() (*T, error) {
	if value := f.value.Load(); value != nil {
		return value, nil
	}
	return nil, f.explain(fmt.Errorf("no %s yet", f.what))
}

func (f *follower[T]) wait(ctx context.Context) (*T, error) {
	value, err := f.value.Wait(ctx)
	if err != nil {
		return nil, f.explain(err)
	}
	return value, nil
}

func (f *follower[T]) explain(err error) error {
	if cause := f.status.Load().Err; cause != nil {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return err
}

// KeyPairConfig names the files of a [KeyPair].
type KeyPairConfig struct {
	// CertFile holds the certificate and any intermediates, as PEM.
	CertFile string
	// KeyFile holds the private key, as PEM. The default is CertFile.
	KeyFile string
	// Poll is how often to read the files without a file event. The default is five seconds.
	Poll time.Duration
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// A KeyPair is the last good certificate and key in some files. It is safe for concurrent use.
type KeyPair struct {
	files follower[tls.Certificate]
}

// NewKeyPair reads the files once. Files that may still come right, such as
// missing or mismatched ones, are no error: [KeyPair.Run] reports them and waits.
// A format that needs converting, such as DER or an encrypted key, is an error.
func NewKeyPair(config KeyPairConfig) (*KeyPair, error) {
	if config.CertFile == "" {
		return nil, errors.New("reload: CertFile is required")
	}
	certFile, keyFile := config.CertFile, cmp.Or(config.KeyFile, config.CertFile)
	k := &KeyPair{files: follower[tls.Certificate]{
		what: "key pair", paths: []string{certFile, keyFile},
		read: func(held *tls.Certificate) (*tls.Certificate, time.Time, error) {
			next, err := pemfile.LoadPair(certFile, keyFile)
			if err != nil {
				return nil, time.Time{}, err
			}
			leaf := chain.Leaf(next)
			if err := checkValidity(held, leaf, time.Now()); err != nil {
				return nil, time.Time{}, fmt.Errorf("%s: %w", certFile, err)
			}
			if held != nil && slices.EqualFunc(held.Certificate, next.Certificate, bytes.Equal) {
				next = held
			}
			return next, leaf.NotAfter, nil
		},
	}}
	if err := k.files.open(config.Poll, config.Logger); err != nil {
		return nil, err
	}
	return k, nil
}

// checkValidity lets a certificate from the future in only where nothing valid
// is held, since this host's clock may be the one that is wrong.
func checkValidity(held *tls.Certificate, next *x509.Certificate, now time.Time) error {
	holdsValid := held != nil && !now.Before(chain.Leaf(held).NotBefore) && !now.After(chain.Leaf(held).NotAfter)
	switch {
	case now.After(next.NotAfter):
		return fmt.Errorf("the certificate or an intermediate expired at %s", next.NotAfter.Format(time.RFC3339))
	case now.Before(next.NotBefore) && holdsValid:
		return fmt.Errorf("the certificate or an intermediate is not valid until %s", next.NotBefore.Format(time.RFC3339))
	}
	return nil
}

// Run follows the files until ctx ends, and then returns nil.
func (k *KeyPair) Run(ctx context.Context) error { return k.files.run(ctx) }

// Current returns the pair, or nil if there has been no good one. Do not modify it.
func (k *KeyPair) Current() *tls.Certificate { return k.files.value.Load() }

// Changed returns a channel that is closed at the next change. Call it before
// [KeyPair.Current] to miss nothing.
func (k *KeyPair) Changed() <-chan struct{} { return k.files.value.Changed() }

// Wait returns the pair as soon as there is one. If ctx ends first, the error
// also says what is wrong with the files.
func (k *KeyPair) Wait(ctx context.Context) (*tls.Certificate, error) { return k.files.wait(ctx) }

// Status returns a snapshot.
func (k *KeyPair) Status() Status { return *k.files.status.Load() }

// StatusChanged returns a channel that is closed when [KeyPair.Status] may next have changed.
func (k *KeyPair) StatusChanged() <-chan struct{} { return k.files.status.Changed() }

// GetCertificate is for [tls.Config.GetCertificate].
func (k *KeyPair) GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return k.files.current()
}

// GetClientCertificate is for [tls.Config.GetClientCertificate].
func (k *KeyPair) GetClientCertificate(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
	return k.files.current()
}

// PoolConfig names the file of a [Pool].
type PoolConfig struct {
	// File holds one or more CA certificates, as PEM.
	File string
	// Poll is how often to read the file without a file event. The default is five seconds.
	Poll time.Duration
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}

// A Pool is the last good set of CAs in a file. A file with one damaged block
// is refused whole, so no CA is lost by accident, and so is one whose CAs have
// all expired. A whole certificate that Go cannot parse is logged and left out.
// It is safe for concurrent use.
type Pool struct {
	file    follower[x509.CertPool]
	leftOut retry.Fault
	// given is the PEM of a Pool without a file.
	given []byte
}

// NewPool reads the file once, and treats faults as [NewKeyPair] does.
func NewPool(config PoolConfig) (*Pool, error) {
	if config.File == "" {
		return nil, errors.New("reload: File is required")
	}
	p := new(Pool)
	p.file.what, p.file.paths, p.file.read = "CA pool", []string{config.File}, p.read
	if err := p.file.open(config.Poll, config.Logger); err != nil {
		return nil, err
	}
	return p, nil
}

// EmptyPool returns a Pool with no file, which trusts nobody until [Pool.Set]. It needs no Run.
func EmptyPool() *Pool {
	p := new(Pool)
	p.file.what, p.file.read, p.file.log = "CA pool", p.read, slog.Default()
	p.file.status.Store(new(Status))
	return p
}

// Set replaces the CAs of an [EmptyPool] with those in bundle, which is PEM. After an error the last good ones stay.
// Calls must not overlap.
func (p *Pool) Set(bundle []byte) error {
	if len(p.file.paths) > 0 {
		return errors.New("reload: the pool follows a file")
	}
	p.given = bundle
	return p.file.refresh().Err
}

func (p *Pool) read(held *x509.CertPool) (pool *x509.CertPool, notAfter time.Time, err error) {
	path, data := "the bundle", p.given
	if len(p.file.paths) > 0 {
		path = p.file.paths[0]
		if data, err = pemfile.ReadFile(path); err != nil {
			return nil, notAfter, err
		}
	}
	contents, err := pemfile.ParseBundle(data)
	if err != nil {
		return nil, notAfter, fmt.Errorf("%s: %w", path, err)
	}
	if p.leftOut.IsNew(contents.LeftOut) {
		p.file.log.Warn("leaving a CA out of the pool", "error", contents.LeftOut)
	}
	pool, notAfter = chain.Pool(contents.Certificates), chain.LastEnd(contents.Certificates)
	if time.Now().After(notAfter) {
		return nil, notAfter, fmt.Errorf("%s: the last CA expired at %s", path, notAfter.Format(time.RFC3339))
	}
	if pool.Equal(held) {
		pool = held
	}
	return pool, notAfter, nil
}

// Run follows the file until ctx ends, and then returns nil.
func (p *Pool) Run(ctx context.Context) error { return p.file.run(ctx) }

// Current returns the CAs, which the caller must not modify. It is nil if there
// have been none, and crypto/tls takes a nil pool for the system's roots:
// prefer [ServerConfig] and [ClientConfig], which then trust nobody.
func (p *Pool) Current() *x509.CertPool { return p.file.value.Load() }

// Changed returns a channel that is closed when the set of CAs next changes.
func (p *Pool) Changed() <-chan struct{} { return p.file.value.Changed() }

// Wait returns the CAs as soon as there are any. If ctx ends first, the error
// also says what is wrong with the file.
func (p *Pool) Wait(ctx context.Context) (*x509.CertPool, error) { return p.file.wait(ctx) }

// Status returns a snapshot.
func (p *Pool) Status() Status { return *p.file.status.Load() }

// StatusChanged returns a channel that is closed when [Pool.Status] may next have changed.
func (p *Pool) StatusChanged() <-chan struct{} { return p.file.status.Changed() }
