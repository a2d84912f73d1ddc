//go:build unix

package manager_test

import (
	"errors"
	"os"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestFilesLostWhileRunningAreWrittenAgain(t *testing.T) {
	for name, lose := range map[string]func(store.Config) error{
		"emptied":      func(c store.Config) error { return os.Truncate(c.CurrentPath(), 0) },
		"link removed": func(c store.Config) error { return os.Remove(c.CurrentPath()) },
		"link removed beside an old pair": func(c store.Config) error {
			old := testpki.NewCA("old").Leaf()
			return errors.Join(os.WriteFile(c.Dir+"/a.crt", old.Cert, 0o600), os.WriteFile(c.Dir+"/a.key", old.Key, 0o600), os.Remove(c.CurrentPath()))
		},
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

func TestAStoreThatCannotBeLoadedOrHoldsAnotherCertificateIsAFaultUntilItIsRight(t *testing.T) {
	inScene(t, func(s *scene) {
		config := store.Config{Dir: s.t.TempDir() + "/pki", Prefix: "a"}
		files := testpki.Must(store.Open(config))
		s.t.Cleanup(func() { _ = files.Close() })
		s.config.Store = files
		s.start()
		wantFault := func(want bool) {
			s.t.Helper()
			if pass(time.Minute); (s.Status().StoreErr != nil) != want {
				s.t.Errorf("the status is: %s", s.Status())
			}
		}
		s.must(errors.Join(os.RemoveAll(config.Dir), os.WriteFile(config.Dir, nil, 0o600)))
		wantFault(true)
		s.must(os.Remove(config.Dir))
		wantFault(false)
		theirs := testpki.NewCA("theirs").Leaf()
		s.must(errors.Join(os.Remove(config.CurrentPath()), os.WriteFile(config.CurrentPath(), append(theirs.Cert, theirs.Key...), 0o600)))
		wantFault(true)
		s.renew()
		wantFault(false)
	})
}
