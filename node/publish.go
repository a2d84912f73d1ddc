package node

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/manager"
)

// publishKubeconfig keeps the kubeconfig usable for kubectl.
func (r *router) publishKubeconfig() {
	if r.client == nil {
		return
	}
	status := r.client.Status()
	unusable := slices.Contains([]manager.Reason{manager.Expired, manager.Bootstrapped, manager.Rejected}, status.Reason)
	// A certificate that began in PREFIX.crt has no current file until it rotates.
	stored := status.StoreErr == nil && modified(r.config.files(ClientPrefix).CurrentPath()) != 0
	if unusable || !stored || nodeOf(status.Certificate) != r.config.Name {
		return
	}
	err := r.updateKubeconfig()
	r.publishing.finish(err, func() {
		r.updateStatus(func(s *Status) { s.KubeconfigErr = err })
		if err != nil {
			r.config.Logger.Error("cannot write the kubeconfig; going on, and retrying the write", "error", err)
		}
	})
}

func (r *router) updateKubeconfig() error {
	path, used := r.config.Kubeconfig, r.link.route.Load().File
	old, err := kubeconfig.Read(path)
	ours := err == nil && r.namesCurrentFile(old)
	switch {
	case ours && (used.Path == path || old.SameServer(used)):
		// An edit of the server stays, whether or not the link has followed it.
		if wanted := r.cas.applyTo(old); !bytes.Equal(wanted.CA, old.CA) {
			return r.writeKubeconfig(wanted, false)
		}
	case err == nil && used.Path == path && r.worksByItself(old):
	case err != nil && used.Path == path && r.worksByItself(used):
		// Its owner may be in the middle of writing it.
	case errors.Is(err, fs.ErrPermission):
		return err
	default:
		if err := r.writeKubeconfig(used, !ours); err != nil {
			return err
		}
		old, _ = kubeconfig.Read(path)
	}
	if old != nil && (used.Path != path || !old.SameUser(used) && old.SameServer(used)) {
		r.moveToFile(old)
	}
	return nil
}

// namesCurrentFile is false for the store's other files, which a rotation leaves behind.
func (r *router) namesCurrentFile(file *kubeconfig.File) bool {
	return sameFile(file.User.ClientCertificate, r.config.files(ClientPrefix).CurrentPath())
}

// worksByItself reports whether someone else keeps file's credentials valid. Nobody renews an embedded node certificate.
func (r *router) worksByItself(file *kubeconfig.File) bool {
	pair, _ := r.config.pairOutsideStore(file)
	embedded := len(file.User.ClientCertificateData) > 0
	return file.HasToken() || pair != nil && (nodeOf(pair.Leaf) == "" || r.config.owns(pair) && !embedded)
}

const backupMark = ".replaced-"

// writeKubeconfig keeps all of from's cluster, such as tls-server-name and proxy-url.
func (r *router) writeKubeconfig(from *kubeconfig.File, keepOld bool) error {
	path, pair := r.kubeconfigTarget(), r.config.files(ClientPrefix).CurrentPath()
	if filepath.Dir(path) == r.config.Dir && path == r.config.Kubeconfig {
		pair = filepath.Base(pair) // The folder then works under any mount path.
	}
	data, err := kubeconfig.Encode(from.Cluster, &clientcmdapi.AuthInfo{ClientCertificate: pair, ClientKey: pair})
	if err := cmp.Or(err, disk.MkdirAllMasked(filepath.Dir(path), 0o755)); err != nil {
		return err
	}
	if old, _ := os.ReadFile(path); keepOld && len(old) > 0 {
		// A name from the content makes one copy, however often the write is retried.
		backup := fmt.Sprintf("%s%s%08x", path, backupMark, crc32.ChecksumIEEE(old))
		if err := (disk.Writer{}).WriteFile(backup, old, 0o600); err != nil {
			return err
		}
		r.config.Logger.Info("keeping a copy of the old kubeconfig", "file", backup)
	}
	if err := (disk.Writer{}).WriteFile(path, data, 0o600); err != nil {
		return err
	}
	r.config.Logger.Info("wrote the kubeconfig", "file", r.config.Kubeconfig)
	return nil
}

// kubeconfigTarget is the file behind a kubeconfig that is a symlink, which stays.
func (r *router) kubeconfigTarget() string {
	if info, err := os.Lstat(r.config.Kubeconfig); err == nil && info.Mode().Type() == fs.ModeSymlink {
		if target, err := filepath.EvalSymlinks(r.config.Kubeconfig); err == nil {
			return target
		}
	}
	return r.config.Kubeconfig
}

func (r *router) removeLeftovers() {
	if r.config.FollowCAs {
		disk.RemoveLeftovers(r.config.caPath())
	}
	if dir, name := filepath.Split(r.kubeconfigTarget()); r.client != nil {
		disk.RemoveLeftoversIn(dir, func(intended string) bool { return intended == name || strings.HasPrefix(intended, name+backupMark) })
	}
}
