package store_test

import (
	"crypto/tls"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

// A folder is an open store for the prefix "server".
type folder struct {
	*store.Files
	store.Config
	t     *testing.T
	links bool
}

func newFolder(t *testing.T, links bool) *folder {
	f := &folder{t: t, links: links, Config: store.Config{Dir: filepath.Join(t.TempDir(), "pki"), Prefix: "server"}}
	f.reopen()
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// inEachLayout runs test with a current file that is a copy and, where the system has links, with a link.
func inEachLayout(t *testing.T, test func(*testing.T, *folder)) {
	t.Run("copy", func(t *testing.T) { test(t, newFolder(t, false)) })
	if disk.HasSymlinks {
		t.Run("link", func(t *testing.T) { test(t, newFolder(t, true)) })
	}
}

// reopen is a restart, which also takes up changes to the Config.
func (f *folder) reopen() {
	f.t.Helper()
	if f.Files != nil {
		check(f.t, f.Close())
	}
	f.Files = testpki.Must(store.Open(f.Config))
	if !f.links {
		f.WithoutLinks()
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newPair() testpki.Pair { return testpki.NewCA("ca").Leaf() }

func entryOf(pair testpki.Pair) store.Entry {
	return store.Entry{Pair: pair.TLS, Received: time.Date(2030, 1, 2, 3, 4, 5, 6, time.UTC), Signer: "example.com/a", Requested: []string{"DNS:localhost"}}
}

func newPending() *store.Pending {
	return &store.Pending{Key: testpki.NewKey(), Name: "certrotor-1", Since: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)}
}

// rotate saves a new pair.
func (f *folder) rotate() testpki.Pair {
	f.t.Helper()
	pair := newPair()
	check(f.t, f.Save(entryOf(pair)))
	return pair
}

func (f *folder) path(name string) string { return filepath.Join(f.Dir, name) }

// names lists the files that match pattern, in order.
func (f *folder) names(pattern string) (names []string) {
	for _, entry := range testpki.Must(os.ReadDir(f.Dir)) {
		if testpki.Must(filepath.Match(pattern, entry.Name())) {
			names = append(names, entry.Name())
		}
	}
	return names
}

func (f *folder) generations() []string { return f.names("server-2???-??-??-??-??-??.pem") }

// snapshot has each file's name and content.
func (f *folder) snapshot() string {
	var text strings.Builder
	for _, name := range f.names("*") {
		text.WriteString(name + "\n" + string(testfiles.Read(f.path(name))))
	}
	return text.String()
}

// wantLoad checks that a reader and a writer both find pair, and that it is then in the current file.
func (f *folder) wantLoad(pair testpki.Pair) store.State {
	f.t.Helper()
	before := f.snapshot()
	read, err := store.Read(f.Config)
	if check(f.t, err); f.snapshot() != before {
		f.t.Fatal("Read changed the folder")
	}
	loaded, err := f.Load()
	check(f.t, err)
	for _, state := range []store.State{read, loaded} {
		if (state.Current == nil) != (pair.TLS == nil) || state.Current != nil && !sameChain(state.Current.Pair, pair.TLS) {
			f.t.Fatalf("not the pair expected, among %v; damage: %v", f.names("*"), state.Damage)
		}
	}
	if pair.TLS != nil {
		f.wantCurrentFile(pair)
	}
	return loaded
}

// wantCurrentFile reads as any other program would.
func (f *folder) wantCurrentFile(oneOf ...testpki.Pair) {
	f.t.Helper()
	got, err := tls.LoadX509KeyPair(f.CurrentPath(), f.CurrentPath())
	if err != nil || !slices.ContainsFunc(oneOf, func(pair testpki.Pair) bool { return sameChain(&got, pair.TLS) }) {
		f.t.Fatalf("the current file is not the pair expected: %v", err)
	}
}

func sameChain(a, b *tls.Certificate) bool {
	return slices.EqualFunc(a.Certificate, b.Certificate, slices.Equal)
}
