package manager_test

import (
	"testing"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestKeyThatCannotBeExportedIsPendingAndThenCurrent(t *testing.T) {
	inScene(t, func(s *scene) {
		config := store.Config{Dir: s.t.TempDir(), Prefix: "a", Keys: new(testpki.Vault)}
		files := testpki.Must(store.Open(config))
		defer func() { s.stop(); _ = files.Close() }()
		s.config.Store, s.config.Keys = files, config.Keys
		s.set(manually)
		s.start()
		s.start()
		s.approve()
		s.start()
		s.wantRequests(1)
		if _, err := pemfile.EncodeKey(s.wantServed("a.test").PrivateKey); err == nil {
			s.t.Error("the key is a plain one")
		}
	})
}

func TestPendingKeyOfAnotherKindIsSuperseded(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		for i, keyType := range []csr.KeyType{"", csr.P384, csr.RSA2048, csr.Ed25519} {
			s.config.KeyType = keyType
			s.start()
			s.start()
			s.wantRequests(i + 1)
		}
		s.config.KeyType, s.config.Keys = "", new(testpki.Vault)
		s.start()
		s.wantRequests(5)
	})
}

func TestFailureToMakeAKeyIsShownAndRetried(t *testing.T) {
	inScene(t, func(s *scene) {
		vault := new(testpki.Vault)
		vault.Locked.Store(true)
		s.config.Keys = vault
		s.start()
		s.wantCause("the vault is locked")
		if got := s.Status().Cause; got != manager.KeyError {
			s.t.Errorf("the cause is %q", got)
		}
		vault.Locked.Store(false)
		pass(2 * time.Second)
		s.wantAllWell()
	})
}
