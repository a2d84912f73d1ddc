// Package agent keeps all of a host's certificates and CA bundles in one
// process, and hands them to other programs as files, commands and signals.
// It is what the commands "certrotor agent" and "certrotor request" run.
//
// Each entry of a [Config] runs by itself, so that its faults hold up no other.
package agent

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

// An Agent is safe for concurrent use.
type Agent struct {
	dir string
	log *slog.Logger

	entries latest.Value[[]*entry]
	// node is the one that was opened last.
	node atomic.Pointer[node.Node]
	// conns has the *kube.Conn of each Credentials.
	conns sync.Map
	// cas are those that the node follows, or nil.
	cas atomic.Pointer[[]*x509.Certificate]
	// statusChanged changes soon after the status of any certificate.
	statusChanged latest.Value[time.Time]

	// firstRequests has a place for each Certificate that is getting its first.
	firstRequests chan struct{}

	// mu orders Run, Update and Close.
	mu sync.Mutex
	// runCtx is nil until Run.
	runCtx context.Context
	closed bool
}

// New checks config, takes its locks and ports, and loads the stored
// certificates. It sends nothing. Call [Agent.Run], [Agent.Once] or [Agent.Close] next.
//
// A Certificate or a Trust that cannot be opened, as in a folder that is not
// mounted yet, is tried again by Run. New fails for it only if no other
// certificate could be opened either, and there is no Trust or another process has its lock.
// An entry whose files a kubelet still rotates waits, without a write, until that has ended.
func New(config Config) (*Agent, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	a := &Agent{dir: config.Dir, log: cmp.Or(config.Logger, slog.Default()), firstRequests: make(chan struct{}, firstRequestsAtOnce)}
	var entries []*entry
	var firstErr error
	var keepsCertificate bool
	for _, entryConfig := range config.entries() {
		e := &entry{config: entryConfig}
		entries = append(entries, e)
		err := e.open(a)
		if errors.Is(err, errSecondWriter) {
			continue
		}
		firstErr = cmp.Or(firstErr, err)
		switch entryConfig.(type) {
		case Node, KeyPair:
			if err != nil {
				closeAll(entries)
				return nil, err
			}
			keepsCertificate = true
		case Certificate:
			keepsCertificate = keepsCertificate || err == nil
		}
	}
	if firstErr != nil && !keepsCertificate && (len(config.Trust) == 0 || errors.Is(firstErr, store.ErrLocked)) {
		closeAll(entries)
		return nil, firstErr
	}
	a.entries.Store(&entries)
	return a, nil
}

// Run keeps every entry until ctx ends. It then releases all that the Agent
// holds, and returns nil with no goroutine left. An Agent runs once.
func (a *Agent) Run(ctx context.Context) error {
	if err := a.start(ctx); err != nil {
		return err
	}
	var reporting sync.WaitGroup
	reporting.Go(func() { a.keepReports(ctx) })
	a.takeRenewalOrders(ctx)
	reporting.Wait()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	closeAll(*a.entries.Load())
	return nil
}

func (a *Agent) start(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed || a.runCtx != nil {
		return errors.New("the agent has already been run or closed")
	}
	a.runCtx = ctx
	for _, e := range *a.entries.Load() {
		e.start(ctx, a)
	}
	return nil
}

// Close releases an Agent that will not be run. Once Run has been called it
// does nothing, so it is safe to defer.
func (a *Agent) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.runCtx == nil {
		a.closed = true
		closeAll(*a.entries.Load())
	}
}

// closeAll closes the entries side by side, since each may wait for open requests.
func closeAll(entries []*entry) {
	var closing sync.WaitGroup
	for _, e := range entries {
		closing.Go(e.close)
	}
	closing.Wait()
}
