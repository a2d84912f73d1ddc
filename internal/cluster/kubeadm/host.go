// Package kubeadm knows a host that kubeadm has set up: its certificates, its static pods and its kubelet.
package kubeadm

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

// kubeadm's paths.
const (
	Dir               = "/etc/kubernetes"
	KubeletKubeconfig = Dir + "/kubelet.conf"
	KubeletDir        = "/var/lib/kubelet"
	KubeletCertDir    = KubeletDir + "/pki"
)

// Files below a Host's Dir.
const (
	CAFile    = "pki/ca.crt"
	CAKeyFile = "pki/ca.key"
	// StateDir is ours. It lies where the static pods see it, and where kubeadm reset deletes it.
	StateDir = "pki/.certrotor"
	// CrossFile has the CA signed by the one before it. While it is there, it belongs in the API server's chain.
	CrossFile = StateDir + "/cross.crt"
	lockFile  = StateDir + "/lock"
)

// A Host is the files below Dir, and the programs that read them.
type Host struct {
	Dir string
	// Kubeadm is the program.
	Kubeadm string
	Log     *slog.Logger
}

// Path returns a file below Dir.
func (h Host) Path(file string) string { return filepath.Join(h.Dir, file) }

// IsControlPlane reports whether the host has an API server's certificate.
func (h Host) IsControlPlane() bool { return disk.Exists(h.Path("pki/apiserver.crt")) }

// A Leaf is one of the certificates that "kubeadm certs renew" knows.
type Leaf struct {
	// Name is kubeadm's. File is a certificate beside its key, or a kubeconfig. Issuer is the CA's file without its ending.
	Name, File, Issuer string
	// Cert is nil if Err says why the pair cannot be read.
	Cert *x509.Certificate
	Err  error
	// Renewable is false under an external CA, whose key is not on the host.
	Renewable bool
}

const clusterCA, etcdCA, frontProxyCA = "pki/ca", "pki/etcd/ca", "pki/front-proxy-ca"

// IsClusters reports whether the cluster's own CA signs it, and not etcd's or the front proxy's.
func (l Leaf) IsClusters() bool { return l.Issuer == clusterCA }

// IsKubeconfig reports whether File is one.
func (l Leaf) IsKubeconfig() bool { return strings.HasSuffix(l.File, ".conf") }

func (l Leaf) files() []string {
	if l.IsKubeconfig() {
		return []string{l.File}
	}
	return []string{l.File, strings.TrimSuffix(l.File, ".crt") + ".key"}
}

func (l Leaf) isValid(now time.Time) bool {
	return l.Cert != nil && !now.Before(l.Cert.NotBefore) && now.Before(l.Cert.NotAfter)
}

// Leaves reads those that the host has. admin.conf is last, since kubeadm uses it to renew the others.
func (h Host) Leaves() (all []Leaf) {
	for _, l := range []Leaf{
		{Name: "etcd-server", File: "pki/etcd/server.crt", Issuer: etcdCA},
		{Name: "etcd-peer", File: "pki/etcd/peer.crt", Issuer: etcdCA},
		{Name: "etcd-healthcheck-client", File: "pki/etcd/healthcheck-client.crt", Issuer: etcdCA},
		{Name: "apiserver-etcd-client", File: "pki/apiserver-etcd-client.crt", Issuer: etcdCA},
		{Name: "front-proxy-client", File: "pki/front-proxy-client.crt", Issuer: frontProxyCA},
		{Name: "apiserver-kubelet-client", File: "pki/apiserver-kubelet-client.crt", Issuer: clusterCA},
		{Name: "apiserver", File: "pki/apiserver.crt", Issuer: clusterCA},
		{Name: "controller-manager.conf", File: "controller-manager.conf", Issuer: clusterCA},
		{Name: "scheduler.conf", File: "scheduler.conf", Issuer: clusterCA},
		{Name: "super-admin.conf", File: "super-admin.conf", Issuer: clusterCA},
		{Name: "admin.conf", File: "admin.conf", Issuer: clusterCA},
	} {
		if !disk.Exists(h.Path(l.File)) {
			continue
		}
		var pair *tls.Certificate
		if l.IsKubeconfig() {
			pair, l.Err = pairIn(h.Path(l.File))
		} else {
			pair, l.Err = pemfile.LoadPair(h.Path(l.File), h.Path(l.files()[1]))
		}
		if pair != nil {
			l.Cert = pair.Leaf
		}
		if l.Renewable = disk.Exists(h.Path(l.Issuer + ".key")); pair != nil || l.Err != nil { // A kubeconfig may have a token.
			all = append(all, l)
		}
	}
	return all
}

func pairIn(path string) (*tls.Certificate, error) {
	file, err := kubeconfig.Read(path)
	if err != nil {
		return nil, err
	}
	return file.Pair()
}

// CAs returns the certificate that signs, for each of the host's CAs, by its file.
func (h Host) CAs() map[string]*x509.Certificate {
	all := map[string]*x509.Certificate{}
	for _, name := range []string{clusterCA, etcdCA, frontProxyCA} {
		if contents, _ := pemfile.Load(h.Path(name + ".crt")); len(contents.Certificates) > 0 {
			all[name+".crt"] = contents.Certificates[0]
		}
	}
	return all
}

// CA returns the cluster's CA with its key.
func (h Host) CA() (authority.CA, error) { return authority.Load(h.Path(CAFile), h.Path(CAKeyFile)) }

// NodeName is the name in the kubelet's client certificate, valid or not.
func (h Host) NodeName() (string, error) {
	pair, err := pairIn(h.Path("kubelet.conf"))
	if err == nil && (pair == nil || names.NodeOf(pair.Leaf.Subject) == "") {
		err = fmt.Errorf("%s has no node's certificate", h.Path("kubelet.conf"))
	}
	if err != nil {
		return "", err
	}
	return names.NodeOf(pair.Leaf.Subject), nil
}

// Admin has the credentials of admin.conf, for this host's own API server.
func (h Host) Admin() (*rest.Config, error) {
	config, err := kubeconfig.Find(h.Path("admin.conf"), "")
	if err != nil {
		return nil, err
	}
	api, err := h.ReadPod(APIServer)
	if err != nil {
		return nil, err
	}
	config.Host, config.ServerName = "https://"+api.Address(), ""
	config.CAData, err = pemfile.ReadFile(h.Path(CAFile))
	return config, err
}

// Write replaces a file below Dir in one step, unless it has this content.
func (h Host) Write(file string, data []byte, mode os.FileMode) error {
	return writeFile(h.Path(file), data, mode)
}

func writeFile(path string, data []byte, mode os.FileMode) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := disk.MkdirAllMasked(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	disk.RemoveLeftovers(path)
	return disk.Writer{}.WriteFile(path, data, mode)
}

// Lock keeps other certrotor processes on this host from changing the control plane. It waits for them until ctx ends.
func (h Host) Lock(ctx context.Context) (unlock func(), err error) {
	if err := os.Mkdir(h.Path(StateDir), 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	lock := disk.NewLock(h.Path(lockFile))
	waiting := retry.Loop{
		Backoff: jitter.Backoff{Min: time.Second, Max: time.Second}, If: func(err error) bool { return errors.Is(err, disk.ErrLocked) },
		Log: func(error) { h.Log.Info("waiting for the renewal or the rollover that runs on this host") },
	}
	if err := waiting.Do(ctx, lock.Hold); err != nil {
		return nil, fmt.Errorf("a renewal or a rollover may be running on this host: %w", err)
	}
	return func() { _ = lock.Release() }, nil
}

// EmbedCAs puts all of ca.crt into the control plane's kubeconfigs. kubeadm puts in only the first CA.
func (h Host) EmbedCAs() error {
	bundle, err := pemfile.ReadFile(h.Path(CAFile))
	for _, l := range h.Leaves() {
		if err == nil && l.IsKubeconfig() && l.Err == nil {
			text, _ := pemfile.ReadText(h.Path(l.File))
			if text, err = WithCAs(text, bundle); err == nil {
				err = h.Write(l.File, []byte(text), 0o600)
			}
		}
	}
	return err
}

// WithCAs returns a kubeconfig in which each cluster that embeds its CAs has this bundle.
func WithCAs(text string, bundle []byte) (string, error) {
	config, err := clientcmd.Load([]byte(text))
	if err != nil {
		return "", errors.New("it is not a kubeconfig") // The parser's error can quote a key.
	}
	for _, cluster := range config.Clusters {
		if len(cluster.CertificateAuthorityData) > 0 {
			cluster.CertificateAuthorityData = bundle
		}
	}
	data, err := clientcmd.Write(*config)
	return string(data), err
}

// KeepCross puts the certificate in [CrossFile] behind the API server's, which kubeadm writes without a chain.
func (h Host) KeepCross() error {
	cross, _ := pemfile.Load(h.Path(CrossFile))
	if len(cross.Certificates) == 0 || time.Now().After(cross.Certificates[0].NotAfter) {
		return nil
	}
	return h.editChain(func(chain []*x509.Certificate) []*x509.Certificate {
		if len(chain) == 1 && chain[0].CheckSignatureFrom(cross.Certificates[0]) == nil {
			return append(chain, cross.Certificates[0])
		}
		return chain
	})
}

// DropCross undoes [Host.KeepCross] for good.
func (h Host) DropCross() error {
	cross, _ := pemfile.Load(h.Path(CrossFile))
	if err := h.editChain(func(chain []*x509.Certificate) []*x509.Certificate {
		return slices.DeleteFunc(chain, func(cert *x509.Certificate) bool { return slices.ContainsFunc(cross.Certificates, cert.Equal) })
	}); err != nil {
		return err
	}
	return disk.Writer{}.Remove(h.Path(CrossFile))
}

func (h Host) editChain(edit func([]*x509.Certificate) []*x509.Certificate) error {
	// The key shows that kubeadm is not halfway through writing the two.
	pair, err := pemfile.LoadPair(h.Path("pki/apiserver.crt"), h.Path("pki/apiserver.key"))
	if err != nil {
		return err
	}
	chain, err := x509.ParseCertificates(slices.Concat(pair.Certificate...))
	if edited := edit(chain); err == nil && len(edited) != len(pair.Certificate) {
		return h.Write("pki/apiserver.crt", pemfile.EncodeBundle(edited), 0o644)
	}
	return err
}

// run returns a program's output. Its error has the end of that.
func run(ctx context.Context, program string, args ...string) (string, error) {
	out, err := exec.CommandContext(ctx, program, args...).CombinedOutput()
	text := strings.TrimSpace(string(out))
	if err != nil {
		return text, fmt.Errorf("%s %s: %w: %s", filepath.Base(program), strings.Join(args, " "), err, text[max(0, len(text)-400):])
	}
	return text, nil
}
