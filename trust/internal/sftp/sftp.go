// Package sftp keeps a bundle in a file on another machine.
package sftp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net"
	"net/url"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/trust/internal/bundle"
	"github.com/certrotor/certrotor/trust/internal/localfile"
)

// checkInterval is about how often a remote file is compared, in case its machine was rebuilt.
const checkInterval = 5 * time.Minute

// A Target connects anew for each sync.
type Target struct {
	location
	files sshFiles
	// synced means that the file has held a bundle of ours in this run.
	synced bool
}

// New takes what follows "sftp:" in a URL. An empty file name stands for ssh's default.
func New(place, keyFile, knownHostsFile string) (*Target, error) {
	at, err := parseURL(place)
	if err != nil {
		return nil, err
	}
	files, err := sshFiles{keyFile, knownHostsFile}.withDefaults()
	if err != nil {
		return nil, err
	}
	_, err = files.clientConfig(at)
	return &Target{location: at, files: files}, err
}

// Changes yields whenever it is time to look again.
func (*Target) Changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for wallclock.Sleep(ctx, checkInterval+retry.UpTo(checkInterval/5)) {
			if !yield(nil) {
				return
			}
		}
	}
}

// Sync replaces the file unless it holds b.
func (t *Target) Sync(ctx context.Context, b *bundle.Bundle) (result bundle.Synced, err error) {
	config, err := t.files.clientConfig(t.location)
	if err != nil {
		return result, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", t.addr)
	if err != nil {
		return result, err
	}
	defer func() { _ = conn.Close() }()
	// Neither SSH nor SFTP takes a context.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	result.Wrote, err = t.session(conn, config, b)
	t.synced = t.synced || err == nil
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer from %s: %w", t.addr, ctx.Err())
	}
	return result, err
}

func (t *Target) session(conn net.Conn, config *ssh.ClientConfig, b *bundle.Bundle) (wrote bool, err error) {
	secure, channels, requests, err := ssh.NewClientConn(conn, t.addr, config)
	if err != nil {
		return false, t.files.explain(err)
	}
	shell := ssh.NewClient(secure, channels, requests)
	defer func() { _ = shell.Close(); _ = shell.Wait() }()
	client, err := sftp.NewClient(shell)
	if err != nil {
		return false, fmt.Errorf("start SFTP: %w", err)
	}
	defer func() { _ = client.Close() }()

	file := remoteFile{client: client, path: t.path, hasModes: !t.hasDrive()}
	if link, err := client.Lstat(file.path); err == nil && link.Mode()&fs.ModeSymlink != 0 {
		if file.path, err = client.RealPath(file.path); err != nil {
			return false, fmt.Errorf("follow the link: %w", err)
		}
	}
	file.old, err = client.Stat(file.path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, fmt.Errorf("stat %s: %w", file.path, err)
	}
	if file.old != nil && !file.old.Mode().IsRegular() {
		return false, localfile.ErrNotRegular
	}
	file.removeLeftovers()
	old, err := file.read()
	if err == nil && bytes.Equal(old, b.Text) {
		return false, nil
	}
	if err := localfile.CheckReplaceable(old, err, b, t.synced); err != nil {
		return false, err
	}
	return true, file.replace(b.Text)
}

// A location is a file on another machine.
type location struct{ user, addr, path string }

// parseURL takes what follows "sftp:". Unlike url.Parse, it lets through the
// backslashes of DOMAIN\user and C:\k\ca.crt, and its errors never quote a password.
func parseURL(place string) (location, error) {
	place, isURL := strings.CutPrefix(place, "//")
	authority, path, _ := strings.Cut(place, "/")
	at := strings.LastIndex(authority, "@")
	server, err := url.Parse("//" + authority[at+1:])
	if !isURL || at < 1 || err != nil || server.Hostname() == "" || server.Host != authority[at+1:] || path == "" {
		return location{}, errors.New("write it as sftp://USER@HOST[:PORT]/PATH, such as sftp://core@node-1/C:/k/kubelet-ca.crt")
	}
	if strings.Contains(authority[:at], ":") {
		return location{}, errors.New("a password is not accepted; authenticate with a key")
	}
	port, err := strconv.ParseUint(cmp.Or(server.Port(), "22"), 10, 16)
	if err != nil || port == 0 {
		return location{}, errors.New("the port must be from 1 to 65535")
	}
	user, userErr := url.PathUnescape(authority[:at])
	path, pathErr := url.PathUnescape(path)
	if userErr != nil || pathErr != nil {
		return location{}, errors.New("write a percent sign as %25")
	}
	u := location{user: user, addr: net.JoinHostPort(server.Hostname(), strconv.FormatUint(port, 10)), path: "/" + path}
	if u.hasDrive() {
		u.path = strings.ReplaceAll(u.path, `\`, "/")
	}
	if strings.HasSuffix(u.path, "/") {
		return location{}, localfile.ErrNotRegular
	}
	return u, nil
}

// hasDrive reports whether the path is like /C:/k, as OpenSSH for Windows wants it.
func (u location) hasDrive() bool {
	return len(u.path) > 3 && u.path[2] == ':' && (u.path[3] == '/' || u.path[3] == '\\')
}

// A remoteFile is an SFTP target during one connection.
type remoteFile struct {
	client *sftp.Client
	path   string
	// old is nil if there is no file yet.
	old fs.FileInfo
	// hasModes is false on Windows, where a new file takes its folder's ACL.
	hasModes bool
}

// read returns what the file holds, up to the limit of any file.
func (f remoteFile) read() ([]byte, error) {
	if f.old == nil {
		return nil, nil
	} else if f.old.Size() > pemfile.MaxSize {
		return nil, errors.New("it is larger than the limit of 4 MiB")
	}
	file, err := f.client.Open(f.path)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(file, pemfile.MaxSize))
	return data, cmp.Or(err, file.Close())
}

func (f remoteFile) replace(text []byte) error {
	folder, name := path.Dir(f.path), path.Base(f.path)
	temp := path.Join(folder, "."+name+".certrotor-tmp-"+rand.Text()[:8])
	file, err := f.client.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return fmt.Errorf("create a file in %s: %w", folder, err)
	}
	err = cmp.Or(f.fill(file, text), file.Close())
	if err == nil {
		err = f.rename(temp)
	}
	if err != nil {
		_ = f.client.Remove(temp)
		return fmt.Errorf("write %s: %w", f.path, err)
	}
	return nil
}

func (f remoteFile) fill(file *sftp.File, text []byte) error {
	if f.hasModes {
		mode := localfile.NewMode
		if created, err := file.Stat(); err == nil && f.old != nil {
			mode = localfile.KeptMode(f.old.Mode(), sameOwner(f.old, created))
		}
		if err := file.Chmod(mode); err != nil {
			return err
		}
	}
	if _, err := file.Write(text); err != nil {
		return err
	}
	if _, ok := f.client.HasExtension("fsync@openssh.com"); ok {
		return file.Sync()
	}
	return nil
}

func sameOwner(a, b fs.FileInfo) bool {
	x, okX := a.Sys().(*sftp.FileStat)
	y, okY := b.Sys().(*sftp.FileStat)
	return okX && okY && x.UID == y.UID && x.GID == y.GID
}

// rename never removes the old file first, which would leave a moment without one.
func (f remoteFile) rename(temp string) error {
	if _, ok := f.client.HasExtension("posix-rename@openssh.com"); ok {
		return f.client.PosixRename(temp, f.path)
	}
	if err := f.client.Rename(temp, f.path); err != nil {
		return fmt.Errorf("%w; the server needs the posix-rename extension to replace a file in one step", err)
	}
	return nil
}

// removeLeftovers removes what lost connections left behind. A recent file may be another replica's.
func (f remoteFile) removeLeftovers() {
	files, _ := f.client.ReadDir(path.Dir(f.path))
	for _, file := range files {
		if name, ok := disk.Leftover(file.Name()); ok && name == path.Base(f.path) && time.Since(file.ModTime()) > time.Hour {
			_ = f.client.Remove(path.Join(path.Dir(f.path), file.Name()))
		}
	}
}
