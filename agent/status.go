package agent

import (
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/certrotor/certrotor/manager"
)

// certificates yields every certificate of the entries that are open.
func (a *Agent) certificates() iter.Seq[*certificate] {
	return func(yield func(*certificate) bool) {
		for _, e := range *a.entries.Load() {
			p := e.parts.Load()
			if p == nil {
				continue
			}
			for _, c := range p.certificates {
				if !yield(c) {
					return
				}
			}
		}
	}
}

func (a *Agent) manager(name string) (*manager.Manager, error) {
	for c := range a.certificates() {
		if c.name == name {
			return c.manager, nil
		}
	}
	return nil, fmt.Errorf("the agent keeps no certificate named %q now", name)
}

// Status returns a snapshot of each certificate by its name. Those of the Node are "client" and "serving".
func (a *Agent) Status() map[string]manager.Status {
	all := map[string]manager.Status{}
	for c := range a.certificates() {
		all[c.name] = c.manager.Status()
	}
	return all
}

// StatusChanged returns a channel that is closed soon after [Agent.Status] next changes.
func (a *Agent) StatusChanged() <-chan struct{} { return a.statusChanged.Changed() }

func (a *Agent) noteStatusChange() { a.statusChanged.Store(new(time.Now())) }

// Current returns the named certificate, or else says why there is no valid one.
// It never waits, so a TLS handshake may call it.
func (a *Agent) Current(name string) (*tls.Certificate, error) {
	m, err := a.manager(name)
	if err != nil {
		return nil, err
	}
	return m.GetCertificate(nil)
}

// Renew asks for the named certificate anew, whatever its deadline.
func (a *Agent) Renew(name string) error {
	m, err := a.manager(name)
	if err == nil {
		m.Renew()
	}
	return err
}

// Ready returns nil if every entry has a valid certificate or bundle, and it is in
// the files of its [Output]. Otherwise it says why not, for each entry.
func (a *Agent) Ready() error {
	var all []error
	for _, e := range *a.entries.Load() {
		all = append(all, a.attribute(e, e.ready()))
	}
	return errors.Join(all...)
}

func (e *entry) ready() error {
	if p := e.parts.Load(); p != nil {
		return firstError(p.readiness)
	}
	return e.notOpen()
}

// label is empty for the main entry, which is the node, the key pair or the only one.
func (a *Agent) label(e *entry) string {
	switch e.config.(type) {
	case Node, KeyPair:
		return ""
	}
	if len(*a.entries.Load()) == 1 {
		return ""
	}
	return e.config.entryName()
}

// attribute names the entry in its error, where that is not obvious.
func (a *Agent) attribute(e *entry, err error) error {
	if label := a.label(e); label != "" && err != nil {
		return fmt.Errorf("%s: %w", label, err)
	}
	return err
}
