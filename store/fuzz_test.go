package store_test

import (
	"crypto"
	"crypto/tls"
	"errors"
	"os"
	"slices"
	"testing"
	"unicode/utf8"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func openForFuzzing(f *testing.F) (store.Config, *store.Files) {
	config := store.Config{Dir: f.TempDir(), Prefix: "server"}
	files := testpki.Must(store.Open(config))
	f.Cleanup(func() { _ = files.Close() })
	return config, files
}

// Whatever a file holds, it is a sound pair, damage, or a key of another kind.
func FuzzRead(f *testing.F) {
	config, files := openForFuzzing(f)
	pendingPath := config.Dir + "/server-pending.key"
	files.WithoutLinks()
	check(f, files.Save(entryOf(newPair())))
	check(f, files.SavePending(newPending()))
	f.Add(testfiles.Read(config.CurrentPath()))
	f.Add(testfiles.Read(pendingPath))
	f.Add(append([]byte(`# certrotor/v1 {"request":7,"since":"soon"}`+"\n"), newPair().Key...))
	for _, entry := range testpki.Must(os.ReadDir(config.Dir)) {
		_ = os.Remove(config.Dir + "/" + entry.Name())
	}

	f.Fuzz(func(t *testing.T, data []byte) {
		testfiles.Write(config.CurrentPath(), data)
		testfiles.Write(pendingPath, data)
		state, err := store.Read(config)
		if _, otherKind := errors.AsType[*pemfile.KeyError](err); otherKind {
			return
		}
		check(t, err)
		if state.Current == nil && state.Damage == nil {
			t.Error("neither a pair nor damage")
		}
		if c := state.Current; c != nil && !pemfile.SameKey(c.Pair.Leaf.PublicKey, c.Pair.PrivateKey.(crypto.Signer).Public()) {
			t.Error("the key does not match")
		}
		if p := state.Pending; p != nil && (p.Key == nil || p.Name == "") {
			t.Error("half a pending request")
		}
	})
}

// No name can break out of the note, for this package or for crypto/tls.
func FuzzNote(f *testing.F) {
	config, files := openForFuzzing(f)
	pair := newPair()
	for _, name := range []string{"DNS:a.test", "\n-----END CERTIFICATE-----\n", "-----BEGIN PRIVATE KEY-----", `\u002d--\`, "\x00\r\u2028"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		check(t, files.Save(store.Entry{Pair: pair.TLS, Signer: name, Requested: []string{name}}))
		state := testpki.Must(store.Read(config))
		check(t, state.Damage)
		if utf8.ValidString(name) && (state.Current.Signer != name || !slices.Equal(state.Current.Requested, []string{name})) {
			t.Errorf("read back as %q", state.Current.Requested)
		}
		_, err := tls.LoadX509KeyPair(config.CurrentPath(), config.CurrentPath())
		check(t, err)
	})
}
