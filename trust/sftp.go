package trust

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net"
	"time"

	"github.com/pkg/sftp"
	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// sftpCheck is about how often a remote file is compared, in case its machine was rebuilt.
const sftpCheck = 5 * time.Minute

// An sftpTarget connects anew for each sync.
type sftpTarget struct {
	sftpURL
	files sshFiles
}

func newSFTPTarget(place string, files sshFiles) (target, error) {
	u, err := parseSFTP(place)
	if err != nil {
		return nil, err
	}
	if files, err = files.withDefaults(); err != nil {
		return nil, err
	}
	_, err = files.clientConfig(u)
	return sftpTarget{u, files}, err
}

func (sftpTarget) changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for wallclock.Sleep(ctx, sftpCheck+chance.UpTo(sftpCheck/5)) && yield(nil) {
		}
	}
}

func (t sftpTarget) sync(ctx context.Context, b *bundle) (result outcome, err error) {
	config, err := t.files.clientConfig(t.sftpURL)
	if err != nil {
		return outcome{}, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", t.addr)
	if err != nil {
		return outcome{}, err
	}
	defer func() { _ = conn.Close() }()
	// Neither SSH nor SFTP takes a context.
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if result.wrote, err = t.session(conn, config, b.text); err != nil && ctx.Err() != nil {
		err = fmt.Errorf("no answer from %s: %w", t.addr, ctx.Err())
	}
	return result, err
}

func (t sftpTarget) session(conn net.Conn, config *ssh.ClientConfig, text []byte) (wrote bool, err error) {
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
	if file.old, err = client.Stat(file.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return false, fmt.Errorf("stat %s: %w", file.path, err)
	}
	if file.old != nil && !file.old.Mode().IsRegular() {
		return false, errNotRegular
	}
	if file.holds(text) {
		return false, nil
	}
	return true, file.replace(text)
}
