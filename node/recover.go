package node

import (
	"context"
	"crypto/tls"
	"fmt"
)

// examine looks for a better route: the cluster may have moved, have a new CA,
// or have been rebuilt. It sends nothing during a plain outage.
func (r *router) examine(ctx context.Context) {
	moved := r.followEdit(ctx)
	trouble, pair := r.link.trouble.Load(), r.ownCertificate()
	if moved || trouble == nil || pair == nil || pair == r.rejected {
		return
	}
	other := r.bootstrapRoute(*trouble)
	if other == nil && !isRefusal(*trouble) {
		return
	}
	// The trouble may be over, or have been one caller's own time-out.
	failure := r.probe(ctx, r.link)
	if isRefusal(failure) {
		r.reject(pair, failure)
	} else if failure != nil && other != nil {
		switch err := r.try(ctx, other); {
		case isRefusal(err):
			r.reject(pair, fmt.Errorf("%s names a new cluster: %w", other.Path, err))
		case err == nil:
			r.config.Logger.Info("moving to the API server of the bootstrap kubeconfig", "file", other.Path, "error", failure)
			r.moveTo(other)
		}
	}
}

// followEdit takes up an edit of the link's kubeconfig, or of a file that it
// names, unless that would leave a route that works for one that does not.
func (r *router) followEdit(ctx context.Context) (moved bool) {
	old := r.link.route.Load()
	file, err := r.read(old.Path)
	if err != nil {
		return false
	}
	next, err := r.routeTo(file)
	if err != nil || next.SameServer(old.File) && (!r.config.NoClient || next.SameUser(old.File) && samePair(next.pair, old.pair)) {
		return false
	}
	if err := r.try(ctx, next); err != nil {
		if r.link.trouble.Load() == nil {
			return false
		}
		if err := r.probe(ctx, r.link); err == nil {
			return false
		}
	}
	r.moveTo(next)
	return true
}

// bootstrapRoute returns the bootstrap kubeconfig's route, if that may cure the trouble.
func (r *router) bootstrapRoute(trouble error) *route {
	path := r.config.BootstrapKubeconfig
	// An outage alone is no reason to go back to an older file's server.
	if path == "" || !isUntrusted(trouble) && modified(path) <= modified(r.config.Kubeconfig) {
		return nil
	}
	file, err := r.read(path)
	if err != nil || file.SameServer(r.link.route.Load().File) {
		return nil
	}
	other, err := r.routeTo(file)
	if err != nil {
		return nil
	}
	return other
}

func samePair(a, b *tls.Certificate) bool {
	return a == b || a != nil && b != nil && a.Leaf.Equal(b.Leaf)
}
