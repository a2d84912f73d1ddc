package deliver

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/windows"
)

// longestVariable leaves room for the name: cmd.exe ignores a variable of over 8,191 characters.
const longestVariable = 8191 - 64

// shell passes the line unquoted, because cmd.exe does not read Go's quoting.
func shell(ctx context.Context, line string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "cmd.exe")
	cmd.SysProcAttr = &syscall.SysProcAttr{CmdLine: `cmd.exe /S /C "` + line + `"`}
	return cmd
}

// newCapture uses a temporary file, which nobody else can open and which goes with its last writer.
func newCapture() (capture, error) {
	path := filepath.Join(os.TempDir(), "certrotor-hook-"+rand.Text())
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return capture{}, err
	}
	handle, err := windows.CreateFile(name, windows.GENERIC_READ|windows.GENERIC_WRITE, 0, nil, windows.CREATE_NEW,
		windows.FILE_ATTRIBUTE_TEMPORARY|windows.FILE_FLAG_DELETE_ON_CLOSE, 0)
	if err != nil {
		return capture{}, err
	}
	file := os.NewFile(uintptr(handle), path)
	return capture{
		sink: file,
		read: func() []byte {
			data, _ := io.ReadAll(io.NewSectionReader(file, 0, captured))
			return data
		},
		close: func() { _ = file.Close() },
	}, nil
}

// Signal always fails.
func Signal(_, _ string) (Hook, error) {
	return Hook{}, errors.New("there are no signals on Windows; run a command instead")
}

// hasAccess cannot see the ACL that stands for the mode.
func hasAccess(fs.FileInfo, fs.FileMode, *int, *int) bool { return true }
