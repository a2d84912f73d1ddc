//go:build !windows

package deliver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// Signal sends the named signal, such as HUP, to the process in the pid file at path.
// The hook fails, and sends nothing, if the file may be stale or forged.
func Signal(name, path string) (Hook, error) {
	short := strings.TrimPrefix(strings.ToUpper(name), "SIG")
	signal := unix.SignalNum("SIG" + short)
	if signal == 0 {
		return Hook{}, fmt.Errorf("the signal %q is unknown; use a name such as HUP or USR1", name)
	}
	return Hook{Name: "signal " + path, Run: func(context.Context, []string) error {
		file, err := readPIDFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("%w: there is no %s", errNotRunning, path)
		} else if err != nil {
			return err
		}
		// On Linux this pins the process, so the one that is checked is the one that is signalled.
		target, err := os.FindProcess(file.pid)
		if err != nil {
			return err
		}
		defer func() { _ = target.Release() }()
		doubt := file.doubt()
		if doubt != nil {
			// Signal 0 only tells whether the process is there.
			err = target.Signal(syscall.Signal(0))
		} else {
			err = target.Signal(signal)
		}
		switch {
		case errors.Is(err, os.ErrProcessDone):
			return fmt.Errorf("%w: there is no process %d", errNotRunning, file.pid)
		case doubt != nil:
			return fmt.Errorf(`refusing to signal process %d from %s: %w; to signal it all the same, replace --pid-file with --exec 'kill -%s "$(head -n 1 %q)"'`,
				file.pid, path, doubt, short, path)
		}
		return err
	}}, nil
}

// A pidFile is a process ID, with who can have written it and when.
type pidFile struct {
	pid     int
	written time.Time
	mode    fs.FileMode
	group   uint32
	// owners are those of the file, and of each symbolic link on the way to it.
	owners []uint32
	// hardLinked means that whoever can write the folder may have put another's file there.
	hardLinked bool
}

// A process is what the system tells of one. Its user and group are the real ones.
type process struct {
	name        string
	started     time.Time
	user, group uint32
}

func readPIDFile(path string) (pidFile, error) {
	// Opening a pipe would block.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return pidFile{}, err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return pidFile{}, err
	} else if !info.Mode().IsRegular() {
		return pidFile{}, fmt.Errorf("%s is not a regular file", path)
	}
	data, err := io.ReadAll(io.LimitReader(file, 4096))
	if err != nil {
		return pidFile{}, err
	}
	text, _ := pemfile.Text(data)
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	// Zero and negative numbers would signal whole groups of processes.
	pid, err := strconv.ParseInt(strings.TrimSpace(line), 10, 32)
	if err != nil || pid <= 0 {
		return pidFile{}, fmt.Errorf("%s does not start with a process ID", path)
	}
	stat := info.Sys().(*syscall.Stat_t)
	owners, err := ownersOf(path)
	return pidFile{
		pid: int(pid), written: info.ModTime(), mode: info.Mode(), group: stat.Gid,
		owners: append(owners, stat.Uid), hardLinked: stat.Nlink > 1,
	}, err
}

// ownersOf returns those of the file, and of the symbolic links that path leads through.
func ownersOf(path string) (owners []uint32, err error) {
	if !filepath.IsAbs(path) {
		dir, _ := unix.Getwd()
		path = dir + "/" + path // Cleaning it would take a ".." before the link that it follows.
	}
	for _, entry := range disk.Route(path) {
		info, err := os.Lstat(entry)
		if err != nil {
			return nil, err
		}
		owners = append(owners, info.Sys().(*syscall.Stat_t).Uid)
	}
	return owners, nil
}

// slack covers file systems that keep whole seconds.
const slack = 1500 * time.Millisecond

// doubt says why the process may not be the one that the file was written for.
func (f pidFile) doubt() error {
	switch f.pid {
	case 1:
		return errors.New("that is init, and the file may be from another container")
	case os.Getpid():
		return errors.New("that is this agent")
	}
	p, err := inspect(f.pid)
	switch {
	case err != nil:
		return fmt.Errorf("cannot tell when it started: %w", err)
	// A process has its ID before anyone can write that down, however it forks.
	case p.started.After(f.written.Add(slack)):
		return fmt.Errorf("%q started %v after the file was written, so the file is stale", p.name, p.started.Sub(f.written).Round(time.Second))
	case f.written.After(time.Now().Add(slack)):
		return errors.New("the file is dated in the future, so it may be stale")
	case f.mode&0o002 != 0 || f.mode&0o020 != 0 && f.group != p.group:
		return fmt.Errorf("the file's mode %#o lets other users write it", f.mode.Perm())
	case f.hardLinked:
		return errors.New("the file is a hard link, which anyone may have made")
	}
	// Nobody may signal through the agent what they cannot signal themselves.
	for _, owner := range f.owners {
		if owner != 0 && owner != p.user && int(owner) != os.Geteuid() {
			return fmt.Errorf("user %d owns the file or a link to it, but %q runs as user %d", owner, p.name, p.user)
		}
	}
	return nil
}
