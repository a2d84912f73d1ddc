//go:build !windows

package deliver_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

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
			if !got.Leaf.Equal(pair.TLS.Leaf) || written(d) != nil || version == previous {
				t.Fatalf("not delivered: %v", written(d))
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

func TestLinksAndFoldersThatOnlyLookLikeOursStay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, target := range map[string]string{"tls.crt": "..data/other.crt", "tls.key": "..database", "..data": "..certrotor-backup"} {
			dir := t.TempDir()
			testpki.Must(0, os.Symlink(target, filepath.Join(dir, name)))
			if _, err := deliver.New(deliver.Config{Dir: dir}); !strings.Contains(fmt.Sprint(err), name+" was written by something else") {
				t.Errorf("a link to %s gave %v", target, err)
			}
		}

		dir := t.TempDir()
		theirs := []string{dir + "/..certrotor-backup/tls.key", dir + "/..certrotor-AAAAAAAAAA/notes", dir + "/ca.crt"}
		for _, path := range theirs {
			testfiles.Write(path, []byte("theirs"))
		}
		_, s, _ := start(t, deliver.Config{Dir: dir})
		for range 3 {
			s.rotate()
			synctest.Wait()
		}
		for _, path := range theirs {
			if string(testfiles.Read(path)) != "theirs" {
				t.Errorf("%s is gone", path)
			}
		}
	})
}

func TestAFolderOfRelease70e382dIsKeptAndRepaired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, old := t.TempDir(), testpki.NewCA("old")
		testfiles.Write(dir+"/..certrotor-ABCDEFG234/tls.key", old.Key)
		for name, target := range map[string]string{"tls.crt": "..data/tls.crt", "tls.key": "..data/tls.key", "..data": "..certrotor-ABCDEFG234"} {
			testpki.Must(0, os.Symlink(target, filepath.Join(dir, name)))
		}
		d, s, _ := start(t, deliver.Config{Dir: dir})
		pair := s.rotate()
		synctest.Wait()
		testfiles.Write(dir+"/tls.key", []byte("damage"))
		time.Sleep(time.Minute)
		if got := testpki.Must(pemfile.LoadPair(dir+"/tls.crt", dir+"/tls.key")); !got.Leaf.Equal(pair.TLS.Leaf) || failure(d) != nil {
			t.Errorf("not delivered: %v", failure(d))
		}
		if _, err := os.Stat(dir + "/..certrotor-ABCDEFG234"); err == nil {
			t.Error("the old key stays")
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
		if finished, err := hooksEnded(d); !finished || !strings.Contains(fmt.Sprint(err), "did not finish in 1s") || tries.Load() != 3 || failure(d) == nil {
			t.Errorf("%d tries, then %v", tries.Load(), err)
		}
	})
}

// A script makes hooks that fail a number of times, and records each run by the hook's letter.
type script struct{ runs string }

func (s *script) hook(letter string, failures int) deliver.Hook {
	return deliver.Hook{Name: letter, Run: func(context.Context, []string) error {
		if s.runs += letter; strings.Count(s.runs, letter) <= failures {
			return errors.New("not yet")
		}
		return nil
	}}
}

func TestHooksStopAtAFailureAndResumeThere(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var script script
		d, s, _ := start(t, deliver.Config{Hooks: []deliver.Hook{script.hook("a", 0), script.hook("b", 4), script.hook("c", 2)}, Timeout: time.Second, Retries: 2})
		for _, want := range []string{"abbb", "abbb" + "abbccc"} {
			s.rotate()
			time.Sleep(time.Minute)
			if finished, err := hooksEnded(d); !finished || (err == nil) != strings.Contains(want, "c") || script.runs != want {
				t.Errorf("ran %s, want %s, then %v", script.runs, want, err)
			}
		}
	})
}

func TestARestartResumesAtTheHookThatFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var script script
		s := new(source)
		config := deliver.Config{
			Source: s, Hooks: []deliver.Hook{script.hook("a", 0), script.hook("b", 1), script.hook("c", 0)},
			Timeout: time.Second, Marker: filepath.Join(t.TempDir(), "marker"), Logger: new(testrun.Log).Logger(),
		}
		wantRuns := func(want string) {
			t.Helper()
			before := script.runs
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_ = testpki.Must(deliver.New(config)).Run(ctx)
			if got := strings.TrimPrefix(script.runs, before); got != want {
				t.Errorf("ran %q, want %q", got, want)
			}
		}
		s.rotate()
		wantRuns("ab")
		wantRuns("bc")
		wantRuns("")
		s.rotate()
		wantRuns("abc")
		config.Hooks[0].Detail = "edited"
		wantRuns("abc")
	})
}

func TestCommandGetsNamesAsText(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	hooks := []deliver.Hook{deliver.Command("exec", `printf %s "$CERT_SUBJECT" >subject; cat "$CERT_KEY_FILE"; false`)}
	d, s, log := start(t, deliver.Config{Dir: dir, Hooks: hooks, Timeout: time.Minute})
	pair := s.rotate(func(c *x509.Certificate) { c.Subject.CommonName = "$(touch ran)\x00" })
	testrun.Await(t, "the hook", func() bool { finished, _ := hooksEnded(d); return finished })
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

// The test runs itself as an agent that exits after its hook.
func TestAHooksDaemonOutlivesTheAgent(t *testing.T) {
	const daemon = `set -e; read -r _ <go; echo out; echo err >&2; sleep 0.1; echo again; head -c 20000000 /dev/zero; test -p /dev/stdout; touch survived`
	if os.Getenv("TEST_AS_AGENT") != "" {
		testpki.Must(0, deliver.Command("exec", "("+daemon+") &").Run(t.Context(), nil))
		return
	}
	dir := t.TempDir()
	testpki.Must(0, syscall.Mkfifo(dir+"/go", 0o600))
	agent := exec.Command(testpki.Must(os.Executable()), "-test.run=^"+t.Name()+"$")
	agent.Dir, agent.Env = dir, append(os.Environ(), "TEST_AS_AGENT=1", "TMPDIR="+dir+"/missing")
	// This also waits for each process that has kept the agent's own output open.
	if out, err := agent.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	testfiles.Write(dir+"/go", []byte("\n"))
	testrun.Await(t, "the daemon's last step", func() bool { return testfiles.Read(dir+"/survived") != nil })
}

func TestAFailureQuotesTheOutputButNoKey(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("TMPDIR", "missing")
	key := testpki.NewCA("ca").Key
	block, _ := pem.Decode(key)
	testfiles.Write("key", key)
	testfiles.Write("der", block.Bytes)
	for line, want := range map[string]string{
		"echo out; echo err >&2":                       "out\nerr",
		"echo said; sleep 3 &":                         "said",
		"yes | head -c 5000000":                        strings.Repeat("y\n", 511) + "y",
		"echo said; cat key":                           "said",
		"echo said; tail -n +2 key":                    "said",
		"echo said; base64 <key":                       "said",
		"echo said; tail -c +4 der":                    "said",
		"openssl pkey -in key -noout -text":            "Private-Key: (256 bit)\npriv:",
		"yes | head -c 1000; tail -n +2 key":           strings.Repeat("y\n", 499) + "y",
		"echo said; od -An -v -tx1 der | tr -d ' \\n'": "said",
	} {
		if err := deliver.Command("exec", line+"\nexit 3").Run(t.Context(), nil); fmt.Sprint(err) != "exit status 3: "+want {
			t.Errorf("%s gave %q", line, err)
		}
	}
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
	testrun.Await(t, "the hook", func() bool { finished, _ := hooksEnded(d); return finished })
	names, omitted, _ := strings.Cut(string(testfiles.Read("names")), " ")
	if given := strings.Count(names, "IP:"); failure(d) != nil || given < 5000 || fmt.Sprint(10000-given) != omitted {
		t.Errorf("%d names and %q omitted: %v", given, omitted, failure(d))
	}
}

func hooksEnded(d *deliver.Delivery) (bool, error) {
	unmet := d.Conditions().Unmet(health.Attention)
	return len(unmet) == 0 || unmet[0].Final, unmet.Err(health.Attention)
}
