// Package kubelet reads the settings of the kubelet on this host.
// A kubelet takes no lock, so only they tell whether it rotates the certificates in a folder.
package kubelet

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

const defaultCertDir = "/var/lib/kubelet/pki"

// A Kubelet is the settings of one that uses the folder.
type Kubelet struct {
	// PID is zero if the process cannot be seen, and the settings come from the file alone.
	PID        int    `yaml:"-"`
	ConfigFile string `yaml:"-"`
	Kubeconfig string `yaml:"-"`
	// DropInDir is its --config-dir. CertificateFlags are those that it was given of the flags for the settings below.
	DropInDir        string   `yaml:"-"`
	CertificateFlags []string `yaml:"-"`

	RotatesClient  bool   `yaml:"rotateCertificates"`
	RotatesServing bool   `yaml:"serverTLSBootstrap"`
	CertFile       string `yaml:"tlsCertFile"`
	Authentication struct {
		X509 struct {
			ClientCAFile string `yaml:"clientCAFile"`
		}
	}
	Address string
	Port    int
}

// Endpoint is where this host reaches the kubelet's server.
func (k Kubelet) Endpoint() string {
	if ip := net.ParseIP(k.Address); ip == nil || ip.IsUnspecified() {
		k.Address = "127.0.0.1"
	}
	return net.JoinHostPort(k.Address, strconv.Itoa(cmp.Or(k.Port, 10250)))
}

func (k Kubelet) String() string {
	if k.PID == 0 {
		return "a kubelet with the settings in " + k.ConfigFile
	}
	return fmt.Sprintf("the kubelet (process %d)", k.PID)
}

// Using returns the kubelet whose --cert-dir is dir. Where no such process can be seen, it
// goes by the config.yaml that kubeadm puts beside the folder, and by the drop-ins of docs/kubelet.md.
// The zero Kubelet means none.
func Using(dir string) Kubelet {
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		if pid, err := strconv.Atoi(process.Name()); err == nil {
			if k, found := inProcess(pid, dir); found {
				return k
			}
		}
	}
	dir, _ = filepath.Abs(dir)
	k := Kubelet{ConfigFile: filepath.Join(filepath.Dir(dir), "config.yaml"), Kubeconfig: "/etc/kubernetes/kubelet.conf"}
	k.read(k.ConfigFile)
	if dir == defaultCertDir {
		k.readDropIns("/etc/kubernetes/kubelet.conf.d")
	}
	if filepath.Base(dir) != "pki" || !k.RotatesClient && !k.RotatesServing {
		return Kubelet{}
	}
	return k
}

func inProcess(pid int, dir string) (k Kubelet, found bool) {
	proc := fmt.Sprint("/proc/", pid)
	// The name comes first: reading a command line can block on the process's memory.
	if name, _ := os.ReadFile(proc + "/comm"); string(name) != "kubelet\n" {
		return k, false
	}
	line, _ := os.ReadFile(proc + "/cmdline")
	args := strings.Split(string(bytes.TrimSuffix(line, []byte{0})), "\x00")[1:]

	flags := pflag.NewFlagSet("kubelet", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsWhitelist.UnknownFlags = true //nolint:staticcheck // Its new name would raise importers' pflag.
	certDir := flags.String("cert-dir", defaultCertDir, "")
	flags.StringVar(&k.DropInDir, "config-dir", "", "")
	flags.StringVar(&k.Address, "address", "", "")
	flags.IntVar(&k.Port, "port", 0, "")
	flags.StringVar(&k.CertFile, "tls-cert-file", "", "")
	flags.StringVar(&k.Authentication.X509.ClientCAFile, "client-ca-file", "", "")
	flags.StringVar(&k.ConfigFile, "config", "", "")
	flags.StringVar(&k.Kubeconfig, "kubeconfig", "", "")
	flags.BoolVar(&k.RotatesClient, "rotate-certificates", false, "")
	flags.BoolVar(&k.RotatesServing, "rotate-server-certificates", false, "")
	if err := flags.Parse(args); err != nil || !disk.SamePath(seenBy(proc, *certDir), dir) {
		return Kubelet{}, false
	}
	k.read(seenBy(proc, k.ConfigFile))
	if k.DropInDir != "" {
		k.readDropIns(seenBy(proc, k.DropInDir))
	}
	k.CertificateFlags = slices.DeleteFunc([]string{"rotate-certificates", "rotate-server-certificates", "tls-cert-file", "client-ca-file"},
		func(name string) bool { return !flags.Changed(name) })
	_ = flags.Parse(args) // Flags beat the files.
	k.PID, k.Kubeconfig = pid, seenBy(proc, k.Kubeconfig)
	return k, true
}

// seenBy returns path as the process sees it, if this user may look there.
func seenBy(proc, path string) string {
	base := proc + "/cwd/"
	if filepath.IsAbs(path) {
		base = proc + "/root"
	}
	if _, err := os.Stat(base + path); err != nil || path == "" {
		return path
	}
	return base + path
}

func (k *Kubelet) readDropIns(dir string) {
	files, _ := filepath.Glob(filepath.Join(dir, "*.conf"))
	for _, file := range files {
		k.read(file)
	}
}

// read keeps the settings that the file does not have.
func (k *Kubelet) read(path string) {
	text, _ := pemfile.ReadText(path)
	_ = yaml.Unmarshal([]byte(text), k)
}
