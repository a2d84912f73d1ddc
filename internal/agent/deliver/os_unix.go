//go:build !windows

package deliver

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// longestVariable leaves room for the name: Linux starts no program with a variable of 128 KiB.
const longestVariable = 128<<10 - 64

// shell gives the command a process group, so that the time limit ends its children too.
func shell(ctx context.Context, line string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "/bin/sh", "-c", line)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// relay passes its input on for as long as that is wanted, and then discards the rest.
const relay = `command -p cat; exec >/dev/null; command -p cat || while read -r _; do :; done`

// newCapture puts a process between the command and the agent. It lives until
// the last writer has gone, so a daemon never meets a closed pipe, and its
// output takes no space.
func newCapture() (capture, error) {
	relayIn, sink, err := os.Pipe()
	if err != nil {
		return capture{}, err
	}
	defer func() { _ = relayIn.Close() }()
	source, relayOut, err := os.Pipe()
	if err != nil {
		return capture{}, errors.Join(err, sink.Close())
	}
	defer func() { _ = relayOut.Close() }()
	cmd := exec.Command("/bin/sh", "-c", relay)
	cmd.Stdin, cmd.Stdout, cmd.Dir, cmd.SysProcAttr = relayIn, relayOut, "/", &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return capture{}, errors.Join(err, sink.Close(), source.Close())
	}
	go func() { _ = cmd.Wait() }()

	first := make(chan []byte, 1)
	go func() {
		data, _ := io.ReadAll(io.LimitReader(source, captured))
		_ = source.Close()
		first <- data
	}()
	return capture{
		sink: sink,
		read: func() []byte {
			_ = sink.Close()
			// A daemon keeps the pipe from ending.
			_ = source.SetReadDeadline(time.Now().Add(time.Second))
			return <-first
		},
		close: func() { _, _ = sink.Close(), source.Close() },
	}, nil
}

func hasAccess(info fs.FileInfo, mode fs.FileMode, owner, group *int) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return info.Mode().Perm() == mode && (owner == nil || ok && int(stat.Uid) == *owner) && (group == nil || ok && int(stat.Gid) == *group)
}
