//go:build unix

package controlplane

import "syscall"

// PauseAPIServer freezes kube-apiserver with its connections open, until resume is called.
func (c *Cluster) PauseAPIServer() (resume func()) {
	_ = c.apiServer.Process.Signal(syscall.SIGSTOP)
	return func() { _ = c.apiServer.Process.Signal(syscall.SIGCONT) }
}
