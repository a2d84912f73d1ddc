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
	"github.com/certrotor/certrotor/internal/wallclock"
)

// A signerSource merges the ClusterTrustBundles of one signer. It has a stream
// for each version of their API, newest first, and follows the first that is served.
type signerSource []objectStream

func newSignerSource(b *builder, signer string) (source, error) {
	if domain, path, _ := strings.Cut(signer, "/"); domain == "" || path == "" {
		return nil, errors.New("give a signer's name, as in clustertrustbundle:example.com/signer")
	}
	var streams signerSource
	for _, version := range []string{"v1", "v1beta1", "v1alpha1"} {
		api, err := resource(b, partial("certificates.k8s.io", version, "ClusterTrustBundle"), "")
		if err != nil {
			return nil, err
		}
		streams = append(streams, objectStream{API: api, FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String()})
	}
	return streams.follow, nil
}

func (s signerSource) follow(ctx context.Context) iter.Seq2[*bundle, error] {
	return func(yield func(*bundle, error) bool) {
		for failures := 1; ; failures++ {
			for _, stream := range s {
				if !followVersion(ctx, stream, yield) {
					return
				}
			}
			err := errors.New("the cluster does not serve ClusterTrustBundles; before Kubernetes 1.37, turn on their feature gate and API version")
			if !yield(nil, err) || !wallclock.Sleep(ctx, backoff(failures)) {
				return
			}
		}
	}
}

// followVersion reports true if the version is not served, or not any more.
func followVersion(ctx context.Context, stream objectStream, yield func(*bundle, error) bool) (unserved bool) {
	texts, listing := map[string]string{}, false
	for event, err := range stream.Events(ctx) {
		switch {
		case apierrors.IsNotFound(err):
			return true
		case err != nil:
			if !yield(nil, err) {
				return false
			}
			continue
		case event.Kind == listwatch.Listing:
			clear(texts)
			listing = true
		case event.Kind == listwatch.Listed:
			listing = false
		case event.Kind == listwatch.Put:
			texts[event.Object.Name] = event.Object.Spec.TrustBundle
		case event.Kind == listwatch.Deleted:
			delete(texts, event.Object.Name)
		}
		if !listing && !yield(mergeByName(texts)) {
			return false
		}
	}
	return false
}

func mergeByName(texts map[string]string) (*bundle, error) {
	if len(texts) == 0 {
		return nil, errors.New("the signer has no ClusterTrustBundle")
	}
	var parts []*bundle
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		part, err := parseBundle([]byte(texts[name]))
		if err != nil {
			return nil, fmt.Errorf("%q: %w", name, err)
		}
		parts = append(parts, part)
	}
	return merge(parts), nil
}
