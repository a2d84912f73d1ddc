package controlplane

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

const defaultVersion = "1.34.3"

// Version is the Kubernetes release that is installed when K8S_BIN is not set.
func Version() string { return cmp.Or(os.Getenv("K8S_VERSION"), defaultVersion) }

// Binaries returns the folder with etcd and the Kubernetes programs, and installs them if it can.
func Binaries() (string, error) {
	if dir := os.Getenv("K8S_BIN"); dir != "" {
		return dir, checkBinaries(dir)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix := filepath.Join(cache, "certrotor", "kubernetes-"+Version())
	dir := filepath.Join(prefix, "bin")
	if checkBinaries(dir) == nil {
		return dir, nil
	}
	if _, err := exec.LookPath("micromamba"); err != nil {
		return "", fmt.Errorf("no control plane to test against: install micromamba, or set K8S_BIN to a folder with "+
			"etcd, kube-apiserver, kube-controller-manager and kubectl %s", Version())
	}
	out, err := exec.Command("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge",
		"kubernetes-server="+Version(), "kubernetes-client="+Version(), "etcd").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("install Kubernetes %s with micromamba: %w\n%s", Version(), err, out)
	}
	return dir, checkBinaries(dir)
}

func checkBinaries(dir string) error {
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kubectl"} {
		if _, err := exec.LookPath(filepath.Join(dir, name)); err != nil {
			return fmt.Errorf("install %s in %s: %w", name, dir, err)
		}
	}
	return nil
}
