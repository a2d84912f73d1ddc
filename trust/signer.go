package trust

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/trust/internal/bundle"
	"github.com/certrotor/certrotor/trust/internal/object"
)

// A signerSource merges the ClusterTrustBundles of one signer. It has a stream
// for each version of their API, newest first, and follows the first that is served.
type signerSource []object.Stream

func newSignerSource(b *builder, signer string) (source, error) {
	if domain, path, _ := strings.Cut(signer, "/"); domain == "" || path == "" {
		return nil, errors.New("give a signer's name, as in clustertrustbundle:example.com/signer")
	}
	var streams signerSource
	for _, version := range []string{"v1", "v1beta1", "v1alpha1"} {
		api, err := resource(b, object.Partial("certificates.k8s.io", version, "ClusterTrustBundle"), "")
		if err != nil {
			return nil, err
		}
		streams = append(streams, object.Stream{API: api, Resume: true, FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String()})
	}
	return streams.follow, nil
}

func (s signerSource) follow(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
	return func(yield func(*bundle.Bundle, error) bool) {
		var unserved retry.Counter
		for {
			for _, stream := range s {
				tryNext := followVersion(ctx, stream, yield)
				if !tryNext {
					return
				}
			}
			err := errors.New("the cluster does not serve ClusterTrustBundles; before Kubernetes 1.37, turn on their feature gate and API version")
			pause := unserved.Fail()
			if !yield(nil, err) || !wallclock.Sleep(ctx, pause) {
				return
			}
		}
	}
}

// followVersion reports true if the version is not served, or not any more.
func followVersion(ctx context.Context, stream object.Stream, yield func(*bundle.Bundle, error) bool) (unserved bool) {
	texts, listing, failed := map[string]string{}, false, false
	for event, err := range stream.Events(ctx) {
		switch {
		case apierrors.IsNotFound(err):
			return true
		case err != nil:
			if failed = true; !yield(nil, err) {
				return false
			}
			continue
		case event.Kind == listwatch.Current && failed:
		case event.Kind == listwatch.Listing:
			clear(texts)
			listing = true
		case event.Kind == listwatch.Listed:
			listing = false
		case event.Kind == listwatch.Put:
			texts[event.Object.Name] = event.Object.Spec.TrustBundle
		case event.Kind == listwatch.Deleted:
			delete(texts, event.Object.Name)
		default:
			continue
		}
		if failed = false; !listing && !yield(mergeByName(texts)) {
			return false
		}
	}
	return false
}

func mergeByName(texts map[string]string) (*bundle.Bundle, error) {
	if len(texts) == 0 {
		return nil, errors.New("the signer has no ClusterTrustBundle")
	}
	var parts []*bundle.Bundle
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		part, err := bundle.Parse([]byte(texts[name]))
		if err != nil {
			return nil, fmt.Errorf("%q: %w", name, err)
		}
		parts = append(parts, part)
	}
	return bundle.Merge(parts), nil
}
