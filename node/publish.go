package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/chance"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
)

// keepKubeconfig keeps the kubeconfig usable for kubectl, and looks once more after ctx ends.
func (n *Node) keepKubeconfig(ctx context.Context) {
	for failures := 0; ; {
		last, statusChanged, homeChanged := ctx.Err() != nil, n.client.StatusChanged(), n.link.home.Changed()
		var retry <-chan time.Time
		err := n.publishKubeconfig()
		if err == nil {
			failures = 0
		} else {
			failures++
			retry = time.After(jitter.APIBackoff().Delay(failures, chance.Fraction()))
		}
		if n.setErr(kubeconfigErr, err) && err != nil {
			n.config.Logger.Error("cannot write the kubeconfig; going on, and retrying the write", "error", err)
		}
		if last {
			return
		}
		for seen, idle := modified(n.config.Kubeconfig), true; idle; {
			idle = false
			select {
			case <-ctx.Done():
			case <-statusChanged:
			case <-homeChanged:
			case <-retry:
			case <-time.After(wallclock.FilePoll):
				idle = modified(n.config.Kubeconfig) == seen
			}
		}
	}
}

func (n *Node) publishKubeconfig() error {
	path, home := n.config.Kubeconfig, n.link.home.Load()
	stored, _ := pemfile.LoadPair(n.clientPath(), n.clientPath())
	if stored == nil || !samePair(stored, n.ownCertificate()) || n.client.Status().Reason == manager.Rejected {
		return nil
	}
	old, err := readKubeconfig(path)
	ours := err == nil && sameFile(old.user.ClientCertificate, n.clientPath())
	switch {
	case ours && (home.path == path || old.sameServer(home)):
	case err == nil && home.path == path && n.worksByItself(old):
	case err != nil && home.path == path && n.worksByItself(home) && home.user.ClientCertificate != n.clientPath():
		// Its owner may be in the middle of writing it.
	case errors.Is(err, fs.ErrPermission):
		return err
	default:
		if err := n.writeKubeconfig(home, !ours); err != nil {
			return err
		}
	}
	if home.path != path {
		if written, err := readKubeconfig(path); err == nil {
			n.link.moveTo(written)
		}
	}
	return nil
}

// worksByItself reports whether someone else keeps k's credentials valid. Nobody renews an embedded node certificate.
func (n *Node) worksByItself(k *kubeconfig) bool {
	embedded := len(k.user.ClientCertificateData) > 0
	return k.hasToken() || k.pair != nil && (nodeOf(k.pair) == "" || n.config.owns(k.pair) && !embedded)
}

// writeKubeconfig keeps all of home's cluster, such as tls-server-name and proxy-url.
func (n *Node) writeKubeconfig(home *kubeconfig, keepOld bool) error {
	path, pair := n.config.Kubeconfig, n.clientPath()
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSymlink {
		if target, err := filepath.EvalSymlinks(path); err == nil {
			path = target
		}
	} else if filepath.Dir(path) == n.config.Dir {
		pair = filepath.Base(pair) // The folder then works under any mount path.
	}
	data, err := clientcmd.Write(oneContext(home.cluster, &clientcmdapi.AuthInfo{ClientCertificate: pair, ClientKey: pair}))
	if err := cmp.Or(err, os.MkdirAll(filepath.Dir(path), 0o755)); err != nil {
		return err
	}
	if old, _ := os.ReadFile(path); keepOld && len(old) > 0 {
		// A name from the content makes one copy, however often the write is retried.
		backup := fmt.Sprintf("%s.replaced-%08x", path, crc32.ChecksumIEEE(old))
		if err := (disk.Writer{}).WriteFile(backup, old, 0o600); err != nil {
			return err
		}
		n.config.Logger.Info("keeping a copy of the old kubeconfig", "file", backup)
	}
	if err := (disk.Writer{}).WriteFile(path, data, 0o600); err != nil {
		return err
	}
	n.config.Logger.Info("wrote the kubeconfig", "file", n.config.Kubeconfig)
	return nil
}
