// Package agent keeps all of a host's certificates and CA bundles in one
// process, and hands them to other programs as files, commands and signals.
// It is what the commands "certrotor agent" and "certrotor request" run.
//
// Each entry of a [Config] runs by itself, so that its faults hold up no other.
// It describes itself by [health.Conditions], from which every view of the Agent derives.
package agent

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

const (
	// openPatience and stopPatience are how long an entry whose disk hangs holds up the others.
	openPatience = 2 * time.Second
	stopPatience = 4 * time.Second
	// statusGap is the least time between two closings of [Agent.StatusChanged], whose readers look at every entry.
	statusGap = 50 * time.Millisecond
)

// An Agent is safe for concurrent use.
type Agent struct {
	dir string
	log *slog.Logger

	entries latest.Value[[]*entry]
	// node is the one that was opened last. It follows followedCAs, and trusts trustedCAs. Each may be nil.
	node                    atomic.Pointer[node.Node]
	followedCAs, trustedCAs atomic.Pointer[[]*x509.Certificate]
	// An entry sends changed, and Run passes that on as statusChanged.
	changed       latest.Wakeup
	statusChanged latest.Signal
	// conns has the *kube.Conn of each Credentials, and pools the *reload.Pool of each Trust's name.
	conns, pools  sync.Map
	bundles       latest.Value[bundles]
	settingBundle sync.Mutex

	// mu orders Run, Update and Close.
	mu              sync.Mutex
	running, closed bool
}

// New checks config, takes its locks and ports, and loads the stored
// certificates. It sends nothing. Call [Agent.Run], [Agent.Once] or [Agent.Close] next.
//
// A Certificate or a Trust that cannot be opened, as in a folder that is not
// mounted yet, is tried again by Run. New fails for it only if no other
// certificate could be opened either, and there is no Trust or another process has its lock.
// An entry whose disk hangs, or whose files a kubelet still rotates, opens when that has ended.
func New(config Config) (*Agent, error) {
	if err := config.Validate(); err != nil {
		return nil, err
	}
	a := &Agent{dir: config.Dir, log: cmp.Or(config.Logger, slog.Default()), changed: latest.NewWakeup()}
	a.bundles.Store(&bundles{})
	entries := a.open(config.entries())
	var firstErr, mainErr error
	var keepsCertificate bool
	for _, e := range entries {
		err := e.openErr()
		if errors.Is(err, errSecondWriter) {
			err = nil
		}
		_, isTrust := e.config.(Trust)
		firstErr, keepsCertificate = cmp.Or(firstErr, err), keepsCertificate || err == nil && !isTrust
		if isMain(e.config) {
			mainErr = cmp.Or(mainErr, err)
		}
	}
	if mainErr != nil || firstErr != nil && !keepsCertificate && (len(config.Trust) == 0 || errors.Is(firstErr, store.ErrLocked)) {
		a.stop(entries)
		return nil, firstErr
	}
	a.entries.Store(&entries)
	return a, nil
}

// open returns an entry for each config, once each has been tried or seems to hang.
func (a *Agent) open(configs []entryConfig) (entries []*entry) {
	await := func() {
		limit, cancel := context.WithTimeout(context.Background(), openPatience)
		defer cancel()
		for _, e := range entries {
			latest.Await(limit, e.tried)
		}
	}
	for _, config := range configs {
		entries = append(entries, newEntry(a, config))
		if _, isNode := config.(Node); isNode {
			await() // The others may need its credentials.
		}
	}
	await()
	return entries
}

// stop ends the entries side by side, and leaves behind one that hangs.
func (a *Agent) stop(entries []*entry) {
	for _, e := range entries {
		e.cancel()
	}
	limit, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	for _, e := range entries {
		if !latest.Await(limit, e.stopped) {
			a.log.Error("the entry does not stop; check the mounts of its folders", "entry", e.config.entryName())
		}
	}
}

// Run keeps every entry until ctx ends. It then releases all that the Agent holds, and
// returns nil with no goroutine left, but for one that a hung disk holds. An Agent runs once.
func (a *Agent) Run(ctx context.Context) error {
	if err := a.start(); err != nil {
		return err
	}
	renewalsEnded := make(chan struct{})
	go func() {
		defer close(renewalsEnded)
		a.takeRenewRequests(ctx)
	}()
	for ctx.Err() == nil {
		select {
		case <-a.changed:
			a.statusChanged.Send()
			wallclock.Sleep(ctx, statusGap)
		case <-ctx.Done():
		}
	}
	limit, cancel := context.WithTimeout(context.Background(), stopPatience)
	defer cancel()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.stop(*a.entries.Load())
	latest.Await(limit, renewalsEnded)
	for _, conn := range a.conns.Range {
		conn.(*kube.Conn).CloseIdle()
	}
	return nil
}

func (a *Agent) start() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed || a.running {
		return errors.New("the agent has already been run or closed")
	}
	a.running = true
	for _, e := range *a.entries.Load() {
		close(e.mayRun)
	}
	return nil
}

// Close releases an Agent that will not be run. Once Run has been called it
// does nothing, so it is safe to defer.
func (a *Agent) Close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.running && !a.closed {
		a.closed = true
		a.stop(*a.entries.Load())
	}
}

// Update changes the Agent to config, but for its Dir and Logger. An entry that
// is deeply equal to a running one is left alone, so one that holds a func never
// is. A changed entry starts again from its store, and asks for a certificate
// only if it needs another. The certificates of a removed entry stay.
//
// After an error, the earlier configuration is still in force.
func (a *Agent) Update(config Config) (err error) {
	if config.Dir != a.dir {
		return fmt.Errorf("the agent's folder cannot change from %q while it runs; restart it", a.dir)
	}
	if err := config.Validate(); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return errors.New("the agent has stopped")
	}
	before, configs := *a.entries.Load(), config.entries()
	wanted, kept := map[string]entryConfig{}, map[string]*entry{}
	for _, config := range configs {
		wanted[config.entryName()] = config
	}
	var removed []*entry
	for _, e := range before {
		if name := e.config.entryName(); reflect.DeepEqual(e.config, wanted[name]) {
			kept[name] = e
		} else {
			removed = append(removed, e)
		}
	}
	// Closing comes first, because an added entry may need the same lock or port.
	a.stop(removed)
	added := a.open(slices.DeleteFunc(slices.Clone(configs), func(c entryConfig) bool { return kept[c.entryName()] != nil }))
	if i := slices.IndexFunc(added, func(e *entry) bool { return e.openErr() != nil }); i >= 0 {
		err = fmt.Errorf("%s: %w", added[i].config.entryName(), added[i].openErr())
		a.stop(added)
		configs, added = configsOf(before), a.open(configsOf(removed))
	}
	for _, e := range added {
		kept[e.config.entryName()] = e
	}
	after := make([]*entry, len(configs))
	for i, config := range configs {
		after[i] = kept[config.entryName()]
	}
	a.entries.Store(&after)
	a.changed.Send()
	for _, e := range added {
		if a.running {
			close(e.mayRun)
		}
	}
	for _, e := range removed {
		if kept[e.config.entryName()] == nil {
			go control.RemoveReport(a.homeFiles(e.config.entryName()))
		}
	}
	return err
}

func configsOf(entries []*entry) (configs []entryConfig) {
	for _, e := range entries {
		configs = append(configs, e.config)
	}
	return configs
}

// Once is [Agent.Run] until every entry is right, stored and delivered.
//
// If ctx ends first, the error starts with its cause, and says what is missing.
// A pending request stays in the store for the next run. A certificate that is
// valid, and only due or unconfirmed, is then a warning and no error: an API
// outage must not keep a program from starting.
func (a *Agent) Once(ctx context.Context) error {
	runCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	ended := make(chan error, 1)
	go func() { ended <- a.Run(runCtx) }()
	var unmet health.Conditions
	for {
		changed := a.StatusChanged()
		unmet = a.Conditions().Unmet(health.Freshness)
		if ctx.Err() != nil || !slices.ContainsFunc(unmet, func(c health.Condition) bool { return !c.Final }) {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case err := <-ended:
			return err
		}
	}
	stop()
	if err := <-ended; err != nil {
		return err
	}
	err := unmet.Err(health.Completion)
	unfinished := cmp.Or(err, unmet.Err(health.Freshness))
	if slices.ContainsFunc(unmet, func(c health.Condition) bool { return c.Reason == awaitingAnswer }) {
		// This follows from kube-controller-manager's CSR cleaner.
		unfinished = fmt.Errorf("%w; the cluster deletes a request an hour after its approval, so run this again within that hour, or without a time limit", unfinished)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return fmt.Errorf("%w: %w", context.Cause(ctx), unfinished)
	case err == nil && unfinished != nil:
		a.log.Warn("the certificates are valid, but may be out of date", "why", unfinished)
	}
	return err
}
