//go:build !linux

package controlplane

import "os/exec"

func dieWithParent(*exec.Cmd) {}
