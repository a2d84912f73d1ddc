package deliver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/certrotor/certrotor/internal/pemfile"
)

// errNotRunning is no failure: a program that starts later reads the new files.
var errNotRunning = errors.New("the program is not running")

// Signal sends the named signal, such as HUP, to the process in pidFile.
func Signal(name, pidFile string) (Hook, error) {
	signal, err := signalNamed(name)
	return Hook{Name: "signal " + pidFile, Run: func(context.Context, []string) error {
		data, err := pemfile.ReadFile(pidFile)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: there is no %s", errNotRunning, pidFile)
		} else if err != nil {
			return err
		}
		text, err := pemfile.Text(data)
		if err != nil {
			return err
		}
		// Zero and negative numbers would signal whole groups of processes.
		line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
		pid, err := strconv.ParseInt(strings.TrimSpace(line), 10, 32)
		if err != nil || pid <= 0 {
			return fmt.Errorf("%s does not start with a process ID", pidFile)
		}
		process, err := os.FindProcess(int(pid))
		if err != nil {
			return err
		}
		defer func() { _ = process.Release() }()
		err = process.Signal(signal)
		if errors.Is(err, os.ErrProcessDone) {
			return fmt.Errorf("%w: there is no process %d", errNotRunning, pid)
		}
		return err
	}}, err
}
