package deliver

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
)

// longestVariable leaves room for the name: cmd.exe ignores a variable of over 8,191 characters.
const longestVariable = 8191 - 64

// shell passes the line unquoted, because cmd.exe does not read Go's quoting.
func shell(ctx context.Context, line string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "cmd.exe")
	cmd.SysProcAttr = &syscall.SysProcAttr{CmdLine: `cmd.exe /S /C "` + line + `"`}
	return cmd
}

func signalNamed(string) (os.Signal, error) {
	return nil, errors.New("there are no signals on Windows; run a command instead")
}

// hasAccess cannot see the ACL that stands for the mode.
func hasAccess(fs.FileInfo, fs.FileMode, *int) bool { return true }
