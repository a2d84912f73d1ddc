package reload_test

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
)

// eventsOnly is a poll so slow that only a file event can pass a test.
const eventsOnly = time.Hour

type pairFiles struct {
	dir, cert, key string
	log            testrun.Log
}

func newPairFiles(t *testing.T) *pairFiles {
	dir := filepath.Join(t.TempDir(), "tls")
	testpki.Must(0, os.Mkdir(dir, 0o700))
	return &pairFiles{dir: dir, cert: filepath.Join(dir, "tls.crt"), key: filepath.Join(dir, "tls.key")}
}

func (f *pairFiles) write(pair testpki.Pair) {
	testfiles.Write(f.cert, pair.Cert)
	testfiles.Write(f.key, pair.Key)
}

func (f *pairFiles) follow(t *testing.T, poll time.Duration) *reload.KeyPair {
	keys := testpki.Must(reload.NewKeyPair(reload.KeyPairConfig{CertFile: f.cert, KeyFile: f.key, Poll: poll, Logger: f.log.Logger()}))
	testrun.Start(t, keys.Run)
	return keys
}

func holds(keys *reload.KeyPair, want testpki.Pair) func() bool {
	return func() bool { return keys.Current() != nil && keys.Current().Leaf.Equal(want.TLS.Leaf) }
}

func TestKeyPairFollowsEachKindOfChangeWithOneNotice(t *testing.T) {
	ca := testpki.NewCA("ca")
	for name, change := range map[string]func(*pairFiles, testpki.Pair){
		"in place": (*pairFiles).write,
		"rename":   func(f *pairFiles, p testpki.Pair) { testfiles.Replace(f.key, p.Key); testfiles.Replace(f.cert, p.Cert) },
		"mount":    func(f *pairFiles, p testpki.Pair) { testfiles.MountTLS(f.dir, p, ca) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			files := newPairFiles(t)
			keys := files.follow(t, eventsOnly)
			for loads := uint64(1); loads <= 6; loads++ {
				pair, changed := ca.Leaf(), keys.Changed()
				change(files, pair)
				testrun.Await(t, "the next pair", holds(keys, pair))
				<-changed
				if status := keys.Status(); status.Loads != loads || !status.NotAfter.Equal(pair.TLS.Leaf.NotAfter) {
					t.Fatalf("after change %d: %+v", loads, status)
				}
			}
		})
	}
}

func TestKeyPairFollowsAnIntermediateAlone(t *testing.T) {
	root, files := testpki.NewCA("root"), newPairFiles(t)
	pair := root.Leaf()
	files.write(pair)
	keys := files.follow(t, eventsOnly)
	for _, name := range []string{"first", "second"} {
		intermediate := root.Intermediate(name)
		testfiles.Write(files.cert, pair.Cert, intermediate.Cert)
		testrun.Await(t, name, func() bool {
			chain := keys.Current().Certificate
			return len(chain) == 2 && string(chain[1]) == string(intermediate.TLS.Leaf.Raw)
		})
	}
}

func TestKeyPairKeepsTheLastGoodOne(t *testing.T) {
	ca := testpki.NewCA("ca")
	good, next := ca.Leaf(), ca.Leaf()
	for want, spoil := range map[string]func(*pairFiles){
		"cut short":       func(f *pairFiles) { testfiles.Write(f.cert, good.Cert, ca.Cert[:100]) },
		"does not match":  func(f *pairFiles) { testfiles.Write(f.cert, next.Cert) },
		"no certificate":  func(f *pairFiles) { testfiles.Write(f.cert) },
		"no private key":  func(f *pairFiles) { testfiles.Write(f.key) },
		"tls.key:":        func(f *pairFiles) { testrun.Await(t, "removal", func() bool { return os.Remove(f.key) == nil }) },
		"expired at":      func(f *pairFiles) { f.write(ca.Leaf(testpki.Valid(-2*time.Hour, -time.Hour))) },
		"not valid until": func(f *pairFiles) { f.write(ca.Leaf(testpki.Valid(time.Hour, 2*time.Hour))) },
		"in DER":          func(f *pairFiles) { testfiles.Write(f.cert, next.TLS.Leaf.Raw) },
		"4 MiB":           func(f *pairFiles) { testfiles.Write(f.cert, good.Cert, make([]byte, 4<<20)) },
	} {
		t.Run(strings.TrimSuffix(want, ":"), func(t *testing.T) {
			t.Parallel()
			files := newPairFiles(t)
			files.write(good)
			keys := files.follow(t, eventsOnly)
			held, changed := keys.Current(), keys.Changed()

			spoil(files)
			testrun.Await(t, "the report", func() bool { return files.log.Count(want) > 0 && keys.Status().Err != nil })
			files.write(good)
			testrun.Await(t, "the recovery", func() bool { return keys.Status().Err == nil })
			select {
			case <-changed:
				t.Error("a notice without a change")
			default:
			}
			if status := keys.Status(); keys.Current() != held || status.Loads != 1 || status.Failures == 0 {
				t.Errorf("the pair did not stay: %+v", status)
			}
		})
	}
}

func TestKeyPairTakesAnEarlyCertificateWhenItsTimeComes(t *testing.T) {
	t.Parallel()
	ca, files := testpki.NewCA("ca"), newPairFiles(t)
	files.write(ca.Leaf())
	keys := files.follow(t, 20*time.Millisecond)
	early := ca.Leaf(testpki.Valid(2*time.Second, time.Hour))
	files.write(early)
	testrun.Await(t, "the early pair", holds(keys, early))
	if loaded := keys.Status().LoadedAt; loaded.Before(early.TLS.Leaf.NotBefore) {
		t.Errorf("loaded at %v, before it was valid", loaded)
	}
	if reports := files.log.Count("not valid until"); reports > 1 {
		t.Errorf("one fault was reported %d times", reports)
	}
}

func TestKeyPairOutlivesItsFolder(t *testing.T) {
	ca, files := testpki.NewCA("ca"), newPairFiles(t)
	keys := files.follow(t, 100*time.Millisecond)
	for range 3 {
		pair := ca.Leaf()
		files.write(pair)
		testrun.Await(t, "the pair", holds(keys, pair))
		testrun.Await(t, "removal", func() bool { return os.RemoveAll(files.dir) == nil })
		testrun.Await(t, "the report", func() bool { return errors.Is(keys.Status().Err, fs.ErrNotExist) })
	}
}

func TestKeyPairSaysWhyThereIsNone(t *testing.T) {
	files := newPairFiles(t)
	keys := files.follow(t, eventsOnly)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := keys.Wait(ended); !errors.Is(err, context.Canceled) || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("Wait: %v", err)
	}
	if _, err := keys.GetCertificate(nil); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("GetCertificate: %v", err)
	}
	testrun.Await(t, "the report", func() bool { return files.log.Count("waiting for a usable key pair") == 1 })
	if err := keys.Run(t.Context()); err == nil {
		t.Error("a second Run was accepted")
	}
	pair := testpki.NewCA("ca").Leaf()
	files.write(pair)
	if got := testpki.Must(keys.Wait(t.Context())); !got.Leaf.Equal(pair.TLS.Leaf) {
		t.Error("Wait returned another pair")
	}
}

func TestNewKeyPair(t *testing.T) {
	pair, files := testpki.NewCA("ca").Leaf(), newPairFiles(t)
	testfiles.Write(files.key, pair.Key, pair.Cert)
	if keys := testpki.Must(reload.NewKeyPair(reload.KeyPairConfig{CertFile: files.key})); !holds(keys, pair)() {
		t.Errorf("a combined file was not read: %v", keys.Status().Err)
	}
	testfiles.Write(files.cert, pair.TLS.Leaf.Raw)
	for want, config := range map[string]reload.KeyPairConfig{
		"CertFile is required": {},
		"Poll is negative":     {CertFile: files.key, Poll: -1},
		"-inform DER":          {CertFile: files.cert, KeyFile: files.key},
		"not a regular file":   {CertFile: files.dir},
	} {
		if _, err := reload.NewKeyPair(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
