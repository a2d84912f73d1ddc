package store_test

import (
	"crypto/x509"
	"slices"
	"testing"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func TestStoreNamesItsOwnFiles(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	older, newer := f.rotate(), f.rotate()
	for _, name := range []string{"client-pending.key", "server-pending.key", "old-updated.pem", "-current.pem", ".hidden-current.pem", "a.crt"} {
		testfiles.Write(f.path(name))
	}
	want := []store.Config{{Dir: f.Dir, Prefix: "client"}, {Dir: f.Dir, Prefix: "old"}, f.Config}
	if got := testpki.Must(store.Find(f.Dir)); !slices.Equal(got, want) {
		t.Errorf("found %v", got)
	}
	if got, ok := store.Named(f.CurrentPath()); !ok || got != f.Config {
		t.Errorf("named %v", got)
	}
	for name, want := range map[string]bool{
		"server-current.pem": true, "server.crt": true, f.generations()[0]: true, "server-two.crt": false, "client.crt": false, "../server.crt": false,
	} {
		if f.Holds(f.path(name)) != want {
			t.Errorf("it holds %s: %t", name, !want)
		}
	}
	if !slices.EqualFunc(store.Generations(f.Config), []*x509.Certificate{newer.TLS.Leaf, older.TLS.Leaf}, (*x509.Certificate).Equal) {
		t.Error("the generations are not the two that were saved")
	}
}
