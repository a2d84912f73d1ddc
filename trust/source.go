package trust

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kube/object"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// A source yields what it holds or why that is of no use: at the start, and
// then whenever that may have changed, until ctx ends.
type source func(ctx context.Context) iter.Seq2[*bundle.Bundle, error]

func fileSource(path string) source {
	return func(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
		return func(yield func(*bundle.Bundle, error) bool) {
			var last *bundle.Bundle
			for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, path) {
				data, err := pemfile.ReadFile(path)
				if err == nil && (last == nil || !bytes.Equal(data, last.Text)) {
					last, err = bundle.Parse(data)
				}
				if !yield(last, err) {
					return
				}
			}
		}
	}
}

func localSource(local LocalSource) source {
	return func(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
		return func(yield func(*bundle.Bundle, error) bool) {
			for range latest.Changes(ctx, local.Changed) {
				if text := local.Bundle(); text != nil && !yield(bundle.Parse(text)) {
					return
				}
			}
		}
	}
}

// A signerSource merges the ClusterTrustBundles of one signer. It has a stream
// for each version of their API, newest first, and follows the first that is served.
type signerSource []object.Stream

func newSignerSource(b *builder, signer string) (source, error) {
	if domain, path, _ := strings.Cut(signer, "/"); domain == "" || path == "" {
		return nil, errors.New("give a signer's name, as in clustertrustbundle:example.com/signer")
	}
	conn, err := b.connect()
	if err != nil {
		return nil, err
	}
	var streams signerSource
	for _, version := range []string{"v1", "v1beta1", "v1alpha1"} {
		api := object.Partial("certificates.k8s.io", version, "ClusterTrustBundle").On(conn, "")
		streams = append(streams, object.Stream{API: api, Resume: true, FieldSelector: fields.OneTermEqualSelector("spec.signerName", signer).String()})
	}
	return streams.follow, nil
}

func (s signerSource) follow(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
	return func(yield func(*bundle.Bundle, error) bool) {
		var unserved retry.Counter
		for {
			for _, stream := range s {
				if unserved := followVersion(ctx, stream, yield); !unserved {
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

// A sourceLoop holds the last good content of one source.
type sourceLoop struct {
	tracker
	source  source
	last    *bundle.Bundle
	warning retry.Fault
}

func (s *Syncer) follow(ctx context.Context, in *sourceLoop) {
	for next, err := range in.source(ctx) {
		newFault := s.take(in, next, err)
		switch {
		case newFault != nil && in.last == nil:
			in.log.Error("waiting for the source; nothing is written until it is good", "error", newFault)
		case newFault != nil:
			in.log.Warn("keeping the source's last good CAs", "error", newFault)
		}
	}
}

// take handles one reading of a source, and returns its fault if that is new.
func (s *Syncer) take(in *sourceLoop, next *bundle.Bundle, err error) (newFault error) {
	s.merging.Lock()
	defer s.merging.Unlock()
	// Expired CAs replace nothing that is valid. Where there is nothing to lose
	// they are taken, so that a source which has run out holds up no other.
	if err == nil && in.last != nil && in.last.Check() == nil {
		err = next.Check()
	}
	changed := err == nil && !next.Equal(in.last)
	if changed {
		in.last = next
		in.log.Info("read the source", "cas", len(next.CAs))
		s.merge()
	}
	if err == nil {
		in.warn(next)
	}
	if !in.record(changed, err) {
		return nil
	}
	return err
}

func (in *sourceLoop) warn(b *bundle.Bundle) {
	warning := errors.Join(b.LeftOut, b.Check())
	if in.warning.IsNew(warning) {
		in.log.Warn("some CAs of the source are left out or of no use", "error", warning)
	}
}

func (s *Syncer) merge() {
	var parts []*bundle.Bundle
	for _, in := range s.sources {
		parts = append(parts, in.last)
	}
	if slices.Contains(parts, nil) {
		return
	}
	merged := bundle.Merge(parts)
	err := merged.Check()
	if s.mergeFault.IsNew(err) {
		s.log.Error("keeping the targets as they are", "error", err)
	}
	if err == nil && !merged.Equal(s.bundle.Load()) {
		s.bundle.Store(merged)
	}
}

// keepsRetiredCAs reports whether name is the ConfigMap to which API servers only ever add CAs.
func keepsRetiredCAs(name Source) bool {
	return strings.Contains(string(name), ":kube-system/extension-apiserver-authentication/")
}
