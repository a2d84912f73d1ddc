//go:build !windows

package deliver_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

type source struct{ latest.Value[tls.Certificate] }

func (s *source) Current() *tls.Certificate { return s.Load() }

func (s *source) rotate(edits ...testpki.Edit) testpki.Pair {
	pair := testpki.NewCA("ca").Leaf(edits...)
	s.Store(pair.TLS)
	return pair
}

func start(t *testing.T, config deliver.Config) (*deliver.Delivery, *source, *testrun.Log) {
	s, log := new(source), new(testrun.Log)
	config.Source, config.Logger, config.Mode = s, log.Logger(), 0o640
	d := testpki.Must(deliver.New(config))
	t.Cleanup(d.Close)
	testrun.Start(t, d.Run)
	return d, s, log
}

func TestFilesSwitchTogether(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir() + "/new"
		d, s, _ := start(t, deliver.Config{Dir: dir, Group: new(os.Getgid())})
		var previous string
		for range 5 {
			pair := s.rotate()
			synctest.Wait()
			got := testpki.Must(pemfile.LoadPair(dir+"/tls.crt", dir+"/tls.key"))
			version := filepath.Dir(testpki.Must(filepath.EvalSymlinks(dir + "/tls.key")))
			if !got.Leaf.Equal(pair.TLS.Leaf) || d.Written() != nil || version == previous {
				t.Fatalf("not delivered: %v", d.Written())
			}
			if file, folder := testpki.Must(os.Stat(dir+"/tls.key")), testpki.Must(os.Stat(version)); file.Mode() != 0o640 || folder.Mode().Perm() != 0o755 {
				t.Errorf("modes %v and %v", file.Mode(), folder.Mode())
			}
			if previous != "" {
				testpki.Must(pemfile.LoadPair(previous+"/tls.crt", previous+"/tls.key"))
			}
			previous = version
		}
		if entries := testpki.Must(os.ReadDir(dir)); len(entries) != 6 {
			t.Errorf("the folder holds %v", entries)
		}

		testpki.Must(0, os.RemoveAll(dir))
		time.Sleep(6 * time.Second)
		testpki.Must(pemfile.LoadPair(dir+"/tls.crt", dir+"/tls.key"))
		if _, err := deliver.New(deliver.Config{Dir: dir}); !errors.Is(err, disk.ErrLocked) || testpki.Must(os.Stat(dir)).Mode().Perm() != 0o755 {
			t.Errorf("the folder that was made again is closed, or not locked: %v", err)
		}
	})
}

func TestAnotherWritersFileIsNeverReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		d, s, _ := start(t, deliver.Config{Dir: dir})
		testfiles.Write(dir+"/tls.key", []byte("theirs"))
		if _, err := deliver.New(deliver.Config{Dir: dir}); err == nil {
			t.Error("New took the folder")
		}
		s.rotate()
		time.Sleep(time.Hour)
		if d.Written() == nil || d.Err() == nil || string(testfiles.Read(dir+"/tls.key")) != "theirs" {
			t.Fatal("the file was replaced")
		}
		testpki.Must(0, os.Remove(dir+"/tls.key"))
		time.Sleep(31 * time.Second)
		if err := d.Written(); err != nil || d.Err() != nil {
			t.Error(err)
		}
	})
}

func TestHooksWaitForTheStoreAndHaveLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tries atomic.Int32
		hang := deliver.Hook{Name: "hang", Run: func(ctx context.Context, _ []string) error {
			tries.Add(1)
			<-ctx.Done()
			return context.Cause(ctx)
		}}
		file := filepath.Join(t.TempDir(), "pair.pem")
		d, s, _ := start(t, deliver.Config{CertFile: file, KeyFile: file, Hooks: []deliver.Hook{hang}, Timeout: time.Second, Retries: 2})
		pair := s.rotate()
		if time.Sleep(time.Minute); tries.Load() > 0 {
			t.Fatal("a hook ran before the file held the certificate")
		}
		testfiles.Write(file, pair.Cert, pair.Key)
		time.Sleep(time.Hour)
		if finished, err := d.Finished(); !finished || !strings.Contains(fmt.Sprint(err), "did not finish in 1s") || tries.Load() != 3 || d.Err() == nil {
			t.Errorf("%d tries, then %v", tries.Load(), err)
		}
	})
}

func TestAFailingHookHoldsNoLaterOneUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		runs := ""
		hook := func(name string, failures int) deliver.Hook {
			return deliver.Hook{Name: name, Run: func(context.Context, []string) error {
				if runs += name; strings.Count(runs, name) <= failures {
					return errors.New("not yet")
				}
				return nil
			}}
		}
		d, s, _ := start(t, deliver.Config{Dir: t.TempDir(), Hooks: []deliver.Hook{hook("a", 0), hook("b", 2), hook("c", 0)}, Timeout: time.Second, Retries: 5})
		s.rotate()
		time.Sleep(time.Minute)
		if finished, err := d.Finished(); !finished || err != nil || runs != "abcbcbc" {
			t.Errorf("ran %s, then %v", runs, err)
		}
	})
}

func TestCommandGetsNamesAsText(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	hooks := []deliver.Hook{deliver.Command("exec", `printf %s "$CERT_SUBJECT" >subject; cat "$CERT_KEY_FILE"; false`)}
	d, s, log := start(t, deliver.Config{Dir: dir, Hooks: hooks, Timeout: time.Minute})
	pair := s.rotate(func(c *x509.Certificate) { c.Subject.CommonName = "$(touch ran)\x00" })
	testrun.Await(t, "the hook", func() bool { finished, _ := d.Finished(); return finished })
	if got := string(testfiles.Read("subject")); !strings.HasPrefix(got, "CN=$(touch ran)") || testfiles.Read("ran") != nil {
		t.Errorf("the subject arrived as %q", got)
	}
	if log.Count("exit status 1") != 1 || log.Count(strings.Split(string(pair.Key), "\n")[1]) > 0 {
		t.Error("the log lacks the failure, or has the key")
	}
}

func TestTimeLimitEndsTheCommandsChildren(t *testing.T) {
	t.Chdir(t.TempDir())
	testpki.Must(0, syscall.Mkfifo("pipe", 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error)
	go func() { ended <- deliver.Command("exec", "sleep 600 >pipe & wait").Run(ctx, nil) }()
	pipe := testpki.Must(os.Open("pipe"))
	defer func() { _ = pipe.Close() }()
	cancel()
	_ = pipe.SetReadDeadline(time.Now().Add(time.Minute))
	if _, err := pipe.Read(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) || <-ended == nil {
		t.Error("the child outlived the command")
	}
}

func TestSignalReachesOneProcess(t *testing.T) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGWINCH)
	defer signal.Stop(signals)
	file := filepath.Join(t.TempDir(), "pid")
	hook := testpki.Must(deliver.Signal("sigwinch", file))
	for _, text := range []string{"", "0", "-1", "word", "99999999999"} {
		if testfiles.Write(file, []byte(text)); !strings.Contains(fmt.Sprint(hook.Run(t.Context(), nil)), "does not start with a process ID") {
			t.Errorf("%q passed for a process ID", text)
		}
	}
	testfiles.Write(file, fmt.Appendf(nil, "\ufeff %d\r\nmore lines\r\n", os.Getpid()))
	if err := hook.Run(t.Context(), nil); err != nil {
		t.Fatal(err)
	}
	testrun.Await(t, "the signal", func() bool { return len(signals) == 1 })
}

func TestCommandRunsWithTenThousandAddresses(t *testing.T) {
	t.Chdir(t.TempDir())
	hooks := []deliver.Hook{deliver.Command("exec", `printf '%s %s' "$CERT_NAMES" "$CERT_NAMES_OMITTED" >names`)}
	d, s, _ := start(t, deliver.Config{Hooks: hooks, Timeout: time.Minute})
	s.rotate(func(c *x509.Certificate) {
		c.DNSNames, c.IPAddresses = nil, nil
		for i := range 10000 {
			c.IPAddresses = append(c.IPAddresses, net.IPv4(192, 168, byte(i>>8), byte(i)))
		}
	})
	testrun.Await(t, "the hook", func() bool { finished, _ := d.Finished(); return finished })
	names, omitted, _ := strings.Cut(string(testfiles.Read("names")), " ")
	if given := strings.Count(names, "IP:"); d.Err() != nil || given < 5000 || fmt.Sprint(10000-given) != omitted {
		t.Errorf("%d names and %q omitted: %v", given, omitted, d.Err())
	}
}
