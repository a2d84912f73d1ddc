// Package rollover replaces the CA of a kubeadm cluster. It runs on each control-plane host, and the
// runs keep step through a ConfigMap. Every step can be repeated, so a run that is killed carries on.
package rollover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
)

// A Rollover is one run on one host.
type Rollover struct {
	kubeadm.Host
	// NewCert and NewKey are files. Without them, the only control-plane host makes a CA.
	NewCert, NewKey                        string
	RestartPods, Compromised, DryRun, Back bool
	// Selector picks the Nodes that the gates wait for, and Timeout limits each gate.
	Selector string
	Timeout  time.Duration
	// Say tells of the progress.
	Say func(format string, values ...any)

	name   string
	conn   *kube.Conn
	record record
	// leftOut has the Nodes that the selector did not pick at the start.
	leftOut map[string]bool
	// from has no key once it is retired.
	from, to authority.CA
}

// ErrShut is the cause of a run that stops at a gate. The cluster works, and the same command carries on.
var ErrShut = errors.New("the gate is shut")

type step struct {
	what string
	run  func(*Rollover, context.Context) error
}

// steps are counted in the record, so their order is part of its format. No host begins one before all have finished the last.
var steps = []step{
	{"Trust both CAs on this host", (*Rollover).trustBoth},
	{"Wait until every node and namespace trusts the new CA", (*Rollover).awaitTrust},
	{"Find the pods that are older than the new bundle", (*Rollover).restartOldPods},
	{"Give the control plane certificates from the new CA", (*Rollover).renewControlPlane},
	{"Sign with the new CA", (*Rollover).switchSigner},
	{"Renew every node's certificates", (*Rollover).renewNodes},
	{"Retire the old CA on this host", (*Rollover).retire},
	{"Wait until nothing accepts the old CA", (*Rollover).awaitRetirement},
}

// finished is the count of a host that has also said its last words.
func finished() int { return len(steps) + 1 }

// Run holds the host's lock. A dry run writes nothing.
func (r *Rollover) Run(ctx context.Context) (err error) {
	if !r.IsControlPlane() {
		return errors.New("this host has no control plane")
	}
	if !r.DryRun {
		unlock, err := r.Lock(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		// A renewal that was cut short may have left the API server unable to start.
		if _, err := r.Renew(ctx, func(kubeadm.Leaf) bool { return false }); err != nil {
			return err
		}
	}
	if r.name, err = r.NodeName(); err != nil {
		return err
	}
	if r.conn, err = kube.Open(r.Admin); err != nil {
		return err
	}
	defer r.conn.CloseIdle()
	if err := r.checkSelector(ctx); err != nil {
		return err
	}
	if err := r.choose(ctx); err != nil || r.to.Cert == nil {
		return err
	}
	if r.DryRun {
		return r.describe(ctx)
	}
	for {
		if err := r.carryOn(ctx); !errors.Is(err, errTurned) {
			return err
		}
		r.Say("Another host has turned the rollover back.")
		if err := r.loadCAs(); err != nil {
			return err
		}
	}
}

// checkSelector keeps a mistyped selector from opening every gate.
func (r *Rollover) checkSelector(ctx context.Context) error {
	hosts, hostsErr := r.hosts(ctx)
	err := persist(ctx, func(ctx context.Context) error {
		r.leftOut = map[string]bool{}
		stream := kube.NodeMetadata().On(r.conn, "").Stream("")
		allErr := stream.Each(ctx, func(node *metav1.PartialObjectMetadata) { r.leftOut[node.Name] = true })
		stream.LabelSelector = r.Selector
		return cmp.Or(allErr, stream.Each(ctx, func(node *metav1.PartialObjectMetadata) { delete(r.leftOut, node.Name) }))
	})
	if err := cmp.Or(hostsErr, err); err != nil {
		return err
	}
	if i := slices.IndexFunc(hosts, func(host string) bool { return r.leftOut[host] }); i >= 0 {
		return fmt.Errorf("the selector leaves out %s, and must pick every control-plane Node; delete the Node of a host that is gone for good", hosts[i])
	}
	r.list("These nodes are left out, and lose the cluster unless they have a host key:", slices.Sorted(maps.Keys(r.leftOut)))
	return nil
}

func (r *Rollover) carryOn(ctx context.Context) error {
	switch {
	case r.record.Done[r.name] == finished():
		r.Say("This run replaces no CA. It only checks whether the cross-signed certificate of the last rollover can go.")
	case r.record.Back:
		r.Say("Going back from the CA %s to %s.", r.record.From, r.record.To)
	default:
		r.Say("From the CA %s to %s.", r.record.From, r.record.To)
	}
	for done := r.record.Done[r.name]; ; done++ {
		if err := r.update(ctx, func(rec *record) error { rec.Done[r.name] = done; return nil }); err != nil {
			return err
		}
		if done >= len(steps) {
			if err := r.finish(ctx); err != nil {
				return err
			}
			return r.update(ctx, func(rec *record) error { rec.Done[r.name] = finished(); return nil })
		}
		if err := r.awaitHosts(ctx, done); err != nil {
			return err
		}
		r.Say("[%d/%d] %s", done+1, len(steps), r.words(steps[done].what))
		if err := steps[done].run(r, ctx); err != nil {
			return err
		}
	}
}

func (r *Rollover) hosts(ctx context.Context) (names []string, err error) {
	err = persist(ctx, func(ctx context.Context) error {
		nodes, err := kubeadm.ControlPlaneNodes(ctx, r.conn)
		names = []string{r.name}
		for _, node := range nodes {
			names = append(names, node.Name)
		}
		return err
	})
	return slices.Compact(slices.Sorted(slices.Values(names))), err
}

// finish drops the cross-signed certificate if nothing needs it, and says what people must do.
func (r *Rollover) finish(ctx context.Context) error {
	if !r.record.Back && disk.Exists(r.Path(keptFile(r.record.From))) {
		if err := os.Rename(r.Path(keptFile(r.record.From)), r.Path(retiredFile(r.record.From))); err != nil {
			return err
		}
	}
	pods, err := r.evictOldPods(ctx, true)
	if err != nil {
		return err
	}
	if err := r.awaitEvictions(ctx); err != nil {
		return err
	}
	var behind []string
	if !r.record.Back {
		behind = r.await(ctx, 0, r.nodes("", r.trusts))
	}
	if len(pods)+len(behind) == 0 || r.record.Compromised {
		if err := r.dropCross(ctx); err != nil {
			return err
		}
	}
	if r.record.Back {
		r.Say("The cluster is back on its old CA.")
		return nil
	}
	r.sayWhatRemains(pods, behind)
	return nil
}
