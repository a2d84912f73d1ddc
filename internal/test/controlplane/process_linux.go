package controlplane

import (
	"cmp"
	"os/exec"
	"syscall"
)

// dieWithParent keeps a test that panics or times out from leaving servers behind.
func dieWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = cmp.Or(cmd.SysProcAttr, new(syscall.SysProcAttr))
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
}
