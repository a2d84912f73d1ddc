//go:build unix

package manager_test

import (
	"os"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestFilesLostWhileRunningAreWrittenAgain(t *testing.T) {
	for name, lose := range map[string]func(store.Config) error{
		"emptied":        func(c store.Config) error { return os.Truncate(c.CurrentPath(), 0) },
		"link removed":   func(c store.Config) error { return os.Remove(c.CurrentPath()) },
		"folder removed": func(c store.Config) error { return os.RemoveAll(c.Dir) },
	} {
		t.Run(name, func(t *testing.T) {
			inScene(t, func(s *scene) {
				config := store.Config{Dir: s.t.TempDir(), Prefix: "a"}
				files := testpki.Must(store.Open(config))
				s.t.Cleanup(func() { _ = files.Close() })
				s.config.Store = struct{ *store.Files }{files}
				s.start()
				s.renew()
				s.set(manually)
				s.renew()

				s.must(lose(config))
				time.Sleep(time.Minute)
				stored := testpki.Must(store.Read(config))
				if stored.Current == nil || !stored.Current.Pair.Leaf.Equal(s.Current().Leaf) || stored.Pending == nil || stored.Damage != nil {
					s.t.Errorf("the store has %+v", stored)
				}
				if failures := s.Status().Failures; failures[manager.DamagedStore] != 1 || len(s.cluster.Requests()) != 3 {
					s.t.Errorf("failures %v, and %d requests", failures, len(s.cluster.Requests()))
				}
				if _, err := store.Open(config); err == nil {
					s.t.Error("a second writer got in")
				}
			})
		})
	}
}
