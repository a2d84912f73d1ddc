package trust

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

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
	isNew := in.record(changed, err)
	if !isNew {
		return nil
	}
	return err
}

func (in *sourceLoop) warn(b *bundle.Bundle) {
	warning := errors.Join(b.LeftOut, b.Check())
	in.warning.Set(warning, func() {
		if warning != nil {
			in.log.Warn("some CAs of the source are left out or of no use", "error", warning)
		}
	})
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
	s.mergeFault.Set(err, func() {
		if err != nil {
			s.log.Error("keeping the targets as they are", "error", err)
		}
	})
	if err == nil && !merged.Equal(s.bundle.Load()) {
		s.bundle.Store(merged)
	}
}

// keepsRetiredCAs reports whether name is the ConfigMap to which API servers only ever add CAs.
func keepsRetiredCAs(name Source) bool {
	return strings.Contains(string(name), ":kube-system/extension-apiserver-authentication/")
}
