//go:build !windows

package deliver

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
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

func signalNamed(name string) (os.Signal, error) {
	if signal := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(name), "SIG")); signal != 0 {
		return signal, nil
	}
	return nil, fmt.Errorf("the signal %q is unknown; use a name such as HUP or USR1", name)
}

func hasAccess(info fs.FileInfo, mode fs.FileMode, group *int) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return info.Mode().Perm() == mode && (group == nil || ok && int(stat.Gid) == *group)
}
