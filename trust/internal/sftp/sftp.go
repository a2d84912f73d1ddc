// Package sftp keeps a bundle in a file on another machine.
package sftp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"time"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"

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
