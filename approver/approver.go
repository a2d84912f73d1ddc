// Package approver decides requests to the kubernetes.io/kubelet-serving
// signer, which Kubernetes never approves by itself.
//
// It approves a request from the node in the subject, for names that the
// operator allows and that this Node alone lists in its status. It denies a
// request that can never qualify. Any other request waits, and is judged again
// when the cause changes.
//
// A node writes its own status, so the lists in [Config] are the real guard.
//
// With [Config.Hosts] it also decides kubelets' client requests, by each host's own key.
//
// docs/approver.md and docs/hosts.md have the rules and the reasons; see also docs/threat-model.md.
package approver

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
)

// An Approver watches requests and Nodes, and makes no API read for a usual request.
// Any number with the same Config may run at once: only one verdict is written.
type Approver struct {
	config  Config
	policy  *policy
	stats   *stats
	running atomic.Bool
}

// New checks config, and starts nothing.
func New(config Config) (*Approver, error) {
	if config.Requests == nil || config.Nodes == nil {
		return nil, errors.New("an approver needs clients for Requests and Nodes")
	}
	if h := config.Hosts; h != nil && (h.Pins == nil || h.Revocations == nil || h.Namespaces == nil) {
		return nil, errors.New("an approver with Hosts needs clients for Pins, Revocations and Namespaces")
	}
	policy, err := newPolicy(config)
	if err != nil {
		return nil, err
	}
	if config.Services == nil && !policy.reservesAnIP() {
		return nil, errors.New("an approver must know the API server's Service IP: set Services, or put that IP in Reserved")
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Approver{config: config, policy: policy, stats: newStats(config.Hosts != nil)}, nil
}

// Run judges requests until ctx ends, and then returns nil. It retries after
// every error of the API; the log and [Approver.Status] report those.
func (a *Approver) Run(ctx context.Context) error {
	if !a.running.CompareAndSwap(false, true) {
		return errors.New("the approver is already running")
	}
	defer a.running.Store(false)
	defer a.stats.stop()
	a.warnOfLifetimeLimit()
	newLoop(a).run(ctx)
	return nil
}

func (a *Approver) warnOfLifetimeLimit() {
	if a.config.MaxLifetime == 0 {
		return
	}
	a.config.Logger.Warn("a CSR that names no lifetime is denied; certrotor agents ask again with the limit, but a kubelet cannot, "+
		"so name each kubelet in --max-lifetime-exempt", "limit", a.config.MaxLifetime, "exempt", a.config.MaxLifetimeExempt)
	if a.config.Hosts == nil {
		a.config.Logger.Warn("the limit covers serving certificates only; without --hosts, kube-controller-manager approves the client certificates")
	}
}

// Status returns a snapshot. It is safe to call at any time, from any goroutine.
func (a *Approver) Status() Status { return a.stats.snapshot() }
