package reload

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
)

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

func (p *Pool) read(held *x509.CertPool) (pool *x509.CertPool, notAfter time.Time, err error) {
	path := p.file.paths[0]
	data, err := pemfile.ReadFile(path)
	if err != nil {
		return nil, notAfter, err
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
