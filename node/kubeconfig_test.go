package node_test

import (
	"bytes"
	"crypto/tls"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
)

func (h *host) embed(user *clientcmdapi.AuthInfo, pair *tls.Certificate) {
	*user = clientcmdapi.AuthInfo{
		ClientCertificateData: pemfile.EncodeCertificates(pair.Certificate...), ClientKeyData: testpki.Must(pemfile.EncodeKey(pair.PrivateKey)),
	}
}

func (h *host) writePair(path string, pair *tls.Certificate) {
	testfiles.Write(path, pemfile.EncodeCertificates(pair.Certificate...), testpki.Must(pemfile.EncodeKey(pair.PrivateKey)))
}

// dropBootstrap makes the bootstrap kubeconfig the only kubeconfig.
func (h *host) dropBootstrap() {
	h.check(os.Rename(h.config.BootstrapKubeconfig, h.config.Kubeconfig))
}

func (h *host) kubeconfigWithCertificateFile(path string) {
	h.dropBootstrap()
	h.writePair(path, h.issue("system:node:"+nodeName))
	h.edit(h.config.Kubeconfig, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
		*user = clientcmdapi.AuthInfo{ClientCertificate: path, ClientKey: path}
	})
}

func (h *host) wantBackup(content []byte) {
	h.Helper()
	files := testpki.Must(filepath.Glob(h.config.Kubeconfig + ".replaced-*"))
	if len(files) != 1 || !slices.Equal(testfiles.Read(files[0]), content) {
		h.Errorf("backups %q do not hold the old kubeconfig", files)
	}
}

func TestKubeconfigKeepsTheServersSettings(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.check(os.Remove(h.config.Kubeconfig))
		h.edit(h.config.BootstrapKubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			cluster.TLSServerName, cluster.ProxyURL = "localhost", "http://127.0.0.1:1"
		})
		h.down.Store(true)
		h.boot()
		written := testfiles.Read(h.config.Kubeconfig)
		h.wantText(string(written), "tls-server-name: localhost", "proxy-url: http://127.0.0.1:1", "client-key: "+h.clientFile())
		if bytes.Contains(written, []byte("token")) {
			h.Error("the kubeconfig has the bootstrap token")
		}
	})
}

func TestEmbeddedCertificateIsReplaced(t *testing.T) {
	onHost(t, func(h *host) {
		h.dropBootstrap()
		h.edit(h.config.Kubeconfig, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			h.embed(user, h.issue("system:node:"+nodeName))
		})
		before := testfiles.Read(h.config.Kubeconfig)
		h.configure(fake.Config{Decide: fake.ApproveAll, Delay: time.Second})
		h.boot()
		h.check(h.readNode(h.RESTConfig()))
		h.pass(lifetime + time.Hour)
		h.wantWorkingKubeconfig()
		h.wantBackup(before)
		if got := h.Client().Status().Rotations; got[manager.Bootstrapped] != 1 {
			h.Errorf("rotations %v", got)
		}
	})
}

func TestAWorkingKubeconfigOfSomeoneElseStays(t *testing.T) {
	for _, prepare := range []func(*host){
		(*host).dropBootstrap,
		func(h *host) { h.kubeconfigWithCertificateFile(filepath.Join(h.TempDir(), "kubelet.pem")) },
	} {
		onHost(t, func(h *host) {
			prepare(h)
			before := testfiles.Read(h.config.Kubeconfig)
			h.boot()
			h.wantRequests(1, 1)
			if !slices.Equal(before, testfiles.Read(h.config.Kubeconfig)) {
				h.Error("the kubeconfig was replaced")
			}
		})
	}
}

func TestDamagedKubeconfigHeals(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		damaged := testfiles.Read(h.config.Kubeconfig)[:100]
		testfiles.Write(h.config.Kubeconfig, damaged)
		h.boot()
		h.wantWorkingKubeconfig()
		h.wantBackup(damaged)
		h.wantRequests(1, 1)
	})
}

func TestKubeconfigFollowsAMovedFolder(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.check(os.Remove(h.config.BootstrapKubeconfig))
		h.check(os.Rename(h.config.Dir, h.config.Dir+"-moved"))
		h.config.Dir += "-moved"
		h.boot()
		h.wantWorkingKubeconfig()
		h.wantRequests(1, 1)
	})
}

func TestKubeconfigInTheFolderWorksInACopyAndComesBack(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Kubeconfig = filepath.Join(h.config.Dir, "kubeconfig")
		h.boot()
		h.check(os.Remove(h.config.Kubeconfig))
		h.pass(6 * time.Second)
		h.wantWorkingKubeconfig()
		h.wantText(string(testfiles.Read(h.config.Kubeconfig)), "client-key: kubelet-client-current.pem")
	})
}

func TestFailingKubeconfigWriteIsRetried(t *testing.T) {
	onHost(t, func(h *host) {
		h.configure(fake.Config{Decide: fake.ApproveAll, Delay: time.Second})
		h.boot()
		h.check(os.Mkdir(h.config.Kubeconfig, 0o700))
		h.pass(time.Minute)
		h.check(h.Ready())
		if h.Status().KubeconfigErr == nil || h.log.Count("cannot write the kubeconfig") != 1 {
			h.Errorf("status %+v", h.Status())
		}
		h.check(os.Remove(h.config.Kubeconfig))
		h.pass(31 * time.Second)
		h.check(h.Status().KubeconfigErr)
		h.wantWorkingKubeconfig()
	})
}

func TestKubeconfigAsPeopleSaveIt(t *testing.T) {
	for name, save := range map[string]func([]byte) ([]byte, error){
		"CRLF":     func(text []byte) ([]byte, error) { return bytes.ReplaceAll(text, []byte("\n"), []byte("\r\n")), nil },
		"UTF-8":    unicode.UTF8BOM.NewEncoder().Bytes,
		"UTF-16LE": unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes,
		"UTF-16BE": unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().Bytes,
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(h *host) {
				testfiles.Write(h.config.BootstrapKubeconfig, testpki.Must(save(testfiles.Read(h.config.BootstrapKubeconfig))))
				h.boot()
				h.check(h.Ready())
			})
		})
	}
}
