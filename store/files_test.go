package store_test

import (
	"crypto/tls"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func TestStoresGiveBackWhatWasSaved(t *testing.T) {
	for name, s := range map[string]manager.Store{"memory": new(store.Memory), "files": newFolder(t, disk.HasSymlinks).Files} {
		t.Run(name, func(t *testing.T) {
			want := func(want store.State) {
				t.Helper()
				keys := cmp.Comparer(func(a, b store.Pending) bool {
					return pemfile.SameKey(a.Key.Public(), b.Key.Public()) && a.Name == b.Name && a.Since.Equal(b.Since)
				})
				if !cmp.Equal(want, testpki.Must(s.Load()), cmp.Comparer(sameChain), keys) {
					t.Fatal("Load differs from what was saved")
				}
			}
			want(store.State{})
			intermediate := testpki.NewCA("root").Intermediate("intermediate")
			entry, pending := entryOf(intermediate.Leaf()), newPending()
			entry.Pair.Certificate = append(entry.Pair.Certificate, intermediate.TLS.Leaf.Raw)
			check(t, s.Save(entry))
			check(t, s.SavePending(pending))
			want(store.State{Current: &entry, Pending: pending})
			for range 2 {
				check(t, s.SavePending(nil))
				want(store.State{Current: &entry})
			}
		})
	}
}

func TestOpenRefusesABadConfig(t *testing.T) {
	dir := t.TempDir()
	testfiles.Write(dir + "/file")
	for want, config := range map[string]store.Config{
		"needs a folder":           {Prefix: "a"},
		"cannot start a file name": {Dir: dir, Prefix: "../a"},
		"or neither":               {Dir: dir, Prefix: "a", CertFile: "a.crt"},
		"keep at least 1":          {Dir: dir, Prefix: "a", Keep: -1},
		"this user can write":      {Dir: dir + "/file/pki", Prefix: "a"},
	} {
		if _, err := store.Open(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestWhatCouldNotBeLoadedIsNotSaved(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	good := f.rotate()
	for name, err := range map[string]error{
		"no pair":     f.Save(store.Entry{}),
		"another key": f.Save(store.Entry{Pair: &tls.Certificate{Certificate: good.TLS.Certificate, PrivateKey: testpki.NewKey()}}),
		"no key":      f.SavePending(&store.Pending{Name: "a"}),
		"no name":     f.SavePending(&store.Pending{Key: testpki.NewKey()}),
	} {
		if err == nil {
			t.Errorf("%s: no error", name)
		}
	}
	check(t, f.wantLoad(good).Damage)
}

func TestSecondWriterIsRefusedAndReadersAreNot(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	pair := f.rotate()
	if _, err := store.Open(f.Config); !errors.Is(err, store.ErrLocked) || !strings.Contains(err.Error(), `"server"`) {
		t.Fatalf("got %v", err)
	}
	check(t, testpki.Must(store.Open(store.Config{Dir: f.Dir, Prefix: "client"})).Close())
	f.wantLoad(pair)

	closed := f.Files
	f.reopen()
	if closed.Save(entryOf(newPair())) == nil {
		t.Error("a closed store wrote")
	}
}

func TestKeepsTheNewestGenerationsAndEveryOtherFile(t *testing.T) {
	for keep, want := range map[int]int{0: 3, 1: 1, 5: 5} {
		inEachLayout(t, func(t *testing.T, f *folder) {
			others := []string{
				"server.crt", "server-backup.pem", "server-1999-01-01-00-00-00.pem.bak", "server-1999-13-01-00-00-00.pem", "server-updated.pem",
				"server-two-1999-01-01-00-00-00.pem", "client-1999-01-01-00-00-00.pem", ".client-current.pem.certrotor-tmp-AAAAAAAA",
			}
			for _, name := range others {
				testfiles.Write(f.path(name), []byte("not the store's"))
			}
			f.Keep = keep
			f.reopen()
			var saved []testpki.Pair
			for range 7 {
				saved = append(saved, f.rotate())
			}
			kept := f.generations()
			if len(kept) != want {
				t.Fatalf("Keep %d left %v", keep, kept)
			}
			for i, pair := range saved[len(saved)-want:] {
				if !strings.Contains(string(testfiles.Read(f.path(kept[i]))), string(pair.Key)) {
					t.Errorf("%s is not generation %d", kept[i], i)
				}
			}
			if gone := slices.DeleteFunc(others, func(name string) bool { return string(testfiles.Read(f.path(name))) == "not the store's" }); len(gone) > 0 {
				t.Errorf("touched %v", gone)
			}
		})
	}
}

func TestNamesRiseAfterTheClockIsSetBack(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	old := newPair()
	testfiles.Write(f.path("server-2999-01-01-00-00-00.pem"), old.Cert, old.Key)
	f.wantLoad(f.rotate())
	if got := f.generations(); got[1] != "server-2999-01-01-00-00-01.pem" {
		t.Error(got)
	}
}

func TestPlainFileInPlaceOfTheLinkRotates(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		f.rotate()
		restored := newPair()
		testfiles.Replace(f.CurrentPath(), restored.Cert, restored.Key)
		f.wantLoad(restored)
		f.wantLoad(f.rotate())
	})
}

func TestFolderWorksUnderAnotherPath(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		pair := f.rotate()
		check(t, f.Close())
		check(t, os.Rename(f.Dir, f.Dir+"-mounted"))
		f.Dir += "-mounted"
		f.wantCurrentFile(pair)
	})
}

func TestPendingKeyOfTheCurrentCertificateIsDropped(t *testing.T) {
	f := newFolder(t, disk.HasSymlinks)
	pair := f.rotate()
	check(t, f.SavePending(&store.Pending{Key: testpki.Must(pemfile.Parse(pair.Key)).Keys[0], Name: "answered"}))
	if f.wantLoad(pair).Pending != nil || len(f.names("*.key")) > 0 {
		t.Error("it is still pending")
	}
}
