//go:build unix

package store_test

import (
	"bytes"
	"crypto/tls"
	"os"
	"sync"
	"syscall"
	"testing"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func TestKeysArePrivateWhateverTheUmask(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0))
	inEachLayout(t, func(t *testing.T, f *folder) {
		f.rotate()
		check(t, f.SavePending(newPending()))
		for _, name := range []string{"server-current.pem", "server-pending.key", f.generations()[0]} {
			if mode := testpki.Must(os.Stat(f.path(name))).Mode(); mode != 0o600 {
				t.Errorf("%s has mode %v", name, mode)
			}
		}
	})
}

func TestBrokenLinkFallsBack(t *testing.T) {
	for name, target := range map[string]string{
		"dangling": "server-2999-01-01-00-00-00.pem", "to itself": "server-current.pem", "to a folder": ".", "to a pipe": "pipe",
	} {
		t.Run(name, func(t *testing.T) {
			f := newFolder(t, true)
			good := f.rotate()
			check(t, os.Remove(f.CurrentPath()))
			check(t, os.Symlink(target, f.CurrentPath()))
			check(t, syscall.Mkfifo(f.path("pipe"), 0o600))
			if state := testpki.Must(f.Load()); state.Damage == nil {
				t.Error("no damage is reported")
			}
			check(t, os.Remove(f.path("pipe")))
			check(t, f.wantLoad(good).Damage)
		})
	}
}

func TestFileBehindAUsersLinkIsNeverTouched(t *testing.T) {
	f := newFolder(t, true)
	outside := f.Dir + "-outside.pem"
	testfiles.Write(outside, []byte("damaged"))
	check(t, os.Symlink(outside, f.CurrentPath()))
	f.wantLoad(testpki.Pair{})
	f.wantLoad(f.rotate())
	if got := string(testfiles.Read(outside)); got != "damaged" {
		t.Errorf("it now has %d bytes", len(got))
	}
}

func TestRemovedFolderIsMadeAgain(t *testing.T) {
	f := newFolder(t, true)
	check(t, os.RemoveAll(f.Dir))
	f.wantLoad(f.rotate())
}

func TestReadersNeverFindTheCurrentFileMissingOrTorn(t *testing.T) {
	inEachLayout(t, func(t *testing.T, f *folder) {
		f.rotate()
		done := make(chan struct{})
		var reader sync.WaitGroup
		reader.Go(func() {
			for {
				select {
				case <-done:
					return
				default:
				}
				data, err := os.ReadFile(f.CurrentPath())
				if err == nil {
					_, err = tls.X509KeyPair(data, data)
				}
				if state, readErr := store.Read(f.Config); err != nil || readErr != nil || state.Current == nil || state.Damage != nil {
					t.Errorf("a reader got %v, and Read %v with damage %v", err, readErr, state.Damage)
					return
				}
			}
		})
		for range 50 {
			f.rotate()
		}
		close(done)
		reader.Wait()
	})
}

func TestAWriterThatLostItsLockWritesNothing(t *testing.T) {
	config := store.Config{Dir: t.TempDir(), Prefix: "a"}
	first := testpki.Must(store.Open(config))
	defer func() { _ = first.Close() }()
	check(t, os.RemoveAll(config.Dir))
	second := testpki.Must(store.Open(config))
	if first.SavePending(newPending()) == nil {
		t.Error("two writers at once")
	}
	check(t, second.Close())
	check(t, first.SavePending(newPending()))
}

// Kubernetes' servers watch the file behind the link, and follow the link again when that file goes.
func TestFileThatTheLinkLedToGoesAtARotation(t *testing.T) {
	for _, killed := range []bool{false, true} {
		f := newFolder(t, true)
		old := f.rotate()
		watched := testpki.Must(os.Open(f.CurrentPath()))
		linked := false
		f.Intercept(func(operation string) error {
			if linked && killed {
				return syscall.EIO
			}
			linked = linked || operation == "sync folder"
			return nil
		})
		f.rotate()
		if killed {
			f.reopen()
		}
		previous := f.path(f.generations()[0])
		if os.SameFile(testpki.Must(watched.Stat()), testpki.Must(os.Stat(previous))) || !bytes.Contains(testfiles.Read(previous), old.Key) {
			t.Errorf("killed %t: the watched file is still there, or its pair is gone", killed)
		}
		check(t, watched.Close())
	}
}
