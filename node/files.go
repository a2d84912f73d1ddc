package node

import (
	"context"
	"crypto/tls"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// firstKubeconfig returns the kubeconfig, or the bootstrap kubeconfig if that can stand in for it.
func (c Config) firstKubeconfig() (*kubeconfig.File, error) {
	file, err := readKubeconfig(c.Kubeconfig)
	switch {
	case err == nil:
		return file, nil
	case c.Kubeconfig == "":
		return nil, fmt.Errorf("no kubeconfig is named, and there is no pod's service account: %w", err)
	case c.NoClient:
		return nil, fmt.Errorf("%w; with no client certificate to keep, the kubeconfig must work as it is", err)
	case c.BootstrapKubeconfig == "":
		return nil, fmt.Errorf("%w; correct the kubeconfig, or name a bootstrap kubeconfig", err)
	}
	if file, err = kubeconfig.Read(c.BootstrapKubeconfig); err != nil {
		return nil, fmt.Errorf("%w; the bootstrap kubeconfig must name a server until there is a usable %s", err, c.Kubeconfig)
	}
	if info, err := os.Stat(c.Kubeconfig); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file; name a file for the kubeconfig", c.Kubeconfig)
	}
	return file, nil
}

func readKubeconfig(path string) (*kubeconfig.File, error) {
	if path == "" {
		return kubeconfig.InCluster()
	}
	return kubeconfig.Read(path)
}

// read returns a kubeconfig with the CAs that the node follows.
func (n *Node) read(path string) (*kubeconfig.File, error) {
	file, err := readKubeconfig(path)
	if err != nil {
		return nil, err
	}
	return n.cas.applyTo(file), nil
}

func (n *Node) logLeftOut(file *kubeconfig.File) {
	if file.LeftOut != nil {
		n.config.Logger.Warn("leaving a CA out", "file", file.Path, "error", file.LeftOut)
	}
}

// namesStore reports whether file's certificate is in the client certificate's own files.
func (c Config) namesStore(file *kubeconfig.File) bool {
	path, files := file.User.ClientCertificate, c.files(ClientPrefix)
	return !c.NoClient && path != "" && (files.Holds(path) || sameFile(path, files.CurrentPath()))
}

// pairOutsideStore returns file's certificate, unless that is the client manager's to read.
func (c Config) pairOutsideStore(file *kubeconfig.File) (*tls.Certificate, error) {
	if c.namesStore(file) {
		return nil, nil
	}
	return file.Pair()
}

// pollFiles tells of each change to the kubeconfigs and the files that they
// name. It polls, because file events would stop testing/synctest's clock.
func (n *Node) pollFiles(ctx context.Context, changed latest.Wakeup) {
	for seen := n.fileDates(); ctx.Err() == nil; {
		period := wallclock.FilePoll
		if n.link.trouble.Load() != nil || n.isBootstrapping() {
			period = time.Second
		}
		wallclock.Sleep(ctx, period)
		if now := n.fileDates(); !slices.Equal(now, seen) {
			seen = now
			changed.Send()
		}
	}
}

func (n *Node) fileDates() (dates []int64) {
	paths := append(n.link.route.Load().Paths(), n.config.Kubeconfig, n.config.BootstrapKubeconfig)
	if tried := n.enrolment.tried.Load(); tried != nil && tried.file != nil {
		paths = append(paths, tried.file.Paths()...)
	}
	for _, path := range paths {
		dates = append(dates, modified(path))
	}
	return dates
}

// modified returns zero for a file that is missing.
func modified(path string) (unixNano int64) {
	if info, err := os.Stat(path); err == nil {
		return info.ModTime().UnixNano()
	}
	return 0
}
