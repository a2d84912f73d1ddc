package deliver_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A daemon is a process of the test's own, with a sound pid file.
type daemon struct {
	*exec.Cmd
	file string
}

func startDaemon(t *testing.T, as *syscall.Credential) daemon {
	d := daemon{exec.Command("sleep", "600"), filepath.Join(t.TempDir(), "pid")}
	d.SysProcAttr = &syscall.SysProcAttr{Credential: as}
	testpki.Must(0, d.Start())
	t.Cleanup(func() { _, _ = d.Process.Kill(), d.Wait() })
	testfiles.Write(d.file, fmt.Appendf(nil, "\ufeff %d\r\nmore lines\r\n", d.Process.Pid))
	return d
}

// want runs the hook, which must refuse with this text, or else send its signal.
func (d daemon) want(t *testing.T, refusal string) {
	t.Helper()
	err := testpki.Must(deliver.Signal("sigterm", d.file)).Run(t.Context(), nil)
	// The first fatal signal decides how a process ends.
	_, _ = d.Process.Kill(), d.Wait()
	signalled := d.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGTERM
	if signalled != (refusal == "") || signalled != (err == nil) {
		t.Fatalf("signalled = %t: %v", signalled, err)
	}
	for _, text := range []string{refusal, d.file, "--exec 'kill -TERM"} {
		if err != nil && !strings.Contains(err.Error(), text) {
			t.Errorf("%q lacks %q", err, text)
		}
	}
}

func redate(path string, by time.Duration) error {
	return os.Chtimes(path, time.Time{}, time.Now().Add(by))
}

func TestSignalRefusesAStaleOrOpenPIDFile(t *testing.T) {
	for name, c := range map[string]struct {
		edit    func(daemon) error
		refusal string
	}{
		"sound":                {func(daemon) error { return nil }, ""},
		"older than a process": {func(d daemon) error { return redate(d.file, -time.Minute) }, `"sleep" started`},
		"from before the boot": {func(d daemon) error { return redate(d.file, -10000*time.Hour) }, "is stale"},
		"clock set back":       {func(d daemon) error { return redate(d.file, time.Hour) }, "in the future"},
		"whole seconds": {func(d daemon) error {
			return os.Chtimes(d.file, time.Time{}, testpki.Must(os.Stat(d.file)).ModTime().Truncate(time.Second))
		}, ""},
		"open to all":       {func(d daemon) error { return os.Chmod(d.file, 0o666) }, "0666 lets other users"},
		"open to its group": {func(d daemon) error { return os.Chmod(d.file, 0o664) }, ""},
		"hard link":         {func(d daemon) error { return os.Link(d.file, d.file+"2") }, "hard link"},
		"symbolic link": {func(d daemon) error {
			return errors.Join(os.Rename(d.file, d.file+"2"), os.Symlink("pid2", d.file))
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, nil)
			testpki.Must(0, c.edit(d))
			d.want(t, c.refusal)
		})
	}
}

func TestSettingTheClockForwardDoesNotMoveAStart(t *testing.T) {
	pid := startDaemon(t, nil).Process.Pid
	before := testpki.Must(deliver.StartedBy(pid, time.Now))
	after := testpki.Must(deliver.StartedBy(pid, func() time.Time { return time.Now().Add(24 * time.Hour) }))
	if after.Sub(before).Abs() > time.Hour {
		t.Errorf("the start moved from %v to %v", before, after)
	}
}

func TestSignalRefusesAnotherUsersPIDFile(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can give a file away")
	}
	const service, other = 61001, 61002
	for name, c := range map[string]struct {
		edit    func(file string) error
		refusal string
	}{
		"root's":        {func(string) error { return nil }, ""},
		"the process's": {func(file string) error { return os.Chown(file, service, service) }, ""},
		"another's":     {func(file string) error { return os.Chown(file, other, service) }, "user 61002 owns"},
		"another group": {func(file string) error { return errors.Join(os.Chown(file, 0, other), os.Chmod(file, 0o664)) }, "lets other users"},
		"another's link": {func(file string) error {
			return errors.Join(os.Rename(file, file+"2"), os.Symlink(file+"2", file), os.Lchown(file, other, other))
		}, "user 61002 owns"},
		"another's link to the folder": {func(file string) error {
			dir := filepath.Dir(file)
			return errors.Join(os.Rename(dir, dir+"2"), os.Symlink(dir+"2", dir), os.Lchown(dir, other, other))
		}, "user 61002 owns"},
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, &syscall.Credential{Uid: service, Gid: service})
			testpki.Must(0, c.edit(d.file))
			d.want(t, c.refusal)
		})
	}
}

func TestSignalRefusesWhatNamesNoDaemon(t *testing.T) {
	file := filepath.Join(t.TempDir(), "pid")
	hook := testpki.Must(deliver.Signal("URG", file))
	ended := exec.Command("true")
	testpki.Must(0, ended.Run())
	const noID = "does not start with a process ID"
	for text, want := range map[string]string{
		"": noID, "0": noID, "word": noID, "99999999999": noID, fmt.Sprint(-ended.Process.Pid): noID,
		fmt.Sprint(os.Getpid()): "this agent", fmt.Sprint(ended.Process.Pid): "is not running",
	} {
		testfiles.Write(file, []byte(text))
		if err := hook.Run(t.Context(), nil); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q gave %v", text, err)
		}
	}
	if err := deliver.DoubtOf(1); !strings.Contains(fmt.Sprint(err), "init") {
		t.Errorf("1 gave %v", err)
	}
	testpki.Must(0, errors.Join(os.Remove(file), syscall.Mkfifo(file, 0o600)))
	if err := hook.Run(t.Context(), nil); !strings.Contains(fmt.Sprint(err), "not a regular file") {
		t.Errorf("a pipe gave %v", err)
	}
}

func TestTheUnitLetsTheAgentSeeOtherUsersProcesses(t *testing.T) {
	if unit := string(testpki.Must(os.ReadFile("../../../deploy/systemd/certrotor.service"))); strings.Contains(unit, "\nProtectProc=") {
		t.Error("ProtectProc makes the agent refuse the pid file of each other user's process")
	}
}
