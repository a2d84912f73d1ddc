package sftp

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"time"

	"github.com/pkg/sftp"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/trust/internal/localfile"
)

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
