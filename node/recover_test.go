package node_test

import (
	"context"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/internal/test/teststream"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/store"
)

func TestOneCallersTimeOutMovesNothing(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		before := testfiles.Read(h.config.Kubeconfig)
		h.edit(h.config.BootstrapKubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			cluster.Server = "https://localhost:6443"
		})
		h.configure(fake.Config{Fault: func(fake.Call) error { return fake.ErrSilence }})
		ctx, cancel := context.WithTimeout(h.Context(), time.Millisecond)
		defer cancel()
		if _, err := kube.Nodes().On(testpki.Must(kube.Connect(h.RESTConfig())), "").Get(ctx, nodeName, metav1.GetOptions{}); err == nil {
			h.Fatal("the call did not time out")
		}
		h.configure(fake.Config{Decide: fake.ApproveAll})
		h.pass(time.Minute)
		if !slices.Equal(before, testfiles.Read(h.config.Kubeconfig)) {
			h.Error("the node left a healthy server")
		}
	})
}

func TestABadEditWaitsWhileTheServerWorks(t *testing.T) {
	onHost(t, func(h *host) {
		h.only.Store(new("fake.invalid:443"))
		h.boot()
		h.edit(h.config.Kubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			cluster.Server = "https://localhost:6443"
		})
		h.pass(time.Minute)
		h.check(h.readNode(h.RESTConfig()))
		h.only.Store(new("localhost:6443"))
		h.breakConnections()
		h.pass(time.Minute)
		h.check(h.readNode(h.RESTConfig()))
	})
}

func TestANewTokenSupersedesThePendingRequest(t *testing.T) {
	for _, restart := range []bool{false, true} {
		onHost(t, func(h *host) {
			h.configure(fake.Config{})
			h.boot()
			h.replace(h.config.BootstrapKubeconfig, testfiles.Read(h.config.BootstrapKubeconfig))
			h.pass(time.Minute)
			h.wantRequests(1, 0)
			h.configure(fake.Config{Decide: fake.ApproveAll})
			if h.newToken(); restart {
				h.boot()
			}
			h.pass(2 * time.Second)
			h.check(h.Ready())
			h.wantRequests(2, 1)
		})
	}
}

func TestANewTokenLeavesAPendingRenewal(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.configure(fake.Config{})
		h.Client().Renew()
		h.newToken()
		h.pass(time.Minute)
		h.wantRequests(2, 1)
	})
}

func TestAnAgentRegistersItsOwnNode(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Name = "Node-1."
		h.check(h.cluster.DeleteNode(nodeName))
		h.configure(fake.Config{Decide: fake.ApproveAll, Delay: time.Second})
		h.boot()
		h.check(h.WaitClient(h.Context()))
		if h.Ready() == nil || h.Object() != nil {
			h.Error("ready without a Node")
		}
		h.setAddresses("localhost")
		h.check(h.Wait(h.Context()))
		if h.Object().Name != nodeName {
			h.Errorf("the Node is %v", h.Object())
		}
	})
}

func TestWaitWrapsTheDenial(t *testing.T) {
	onHost(t, func(h *host) {
		h.configure(fake.Config{})
		h.boot()
		h.check(h.cluster.Deny(h.cluster.Requests()[0].Name, "no"))
		ctx, cancel := context.WithTimeout(h.Context(), time.Second)
		defer cancel()
		if denial, ok := errors.AsType[*csr.Error](h.WaitClient(ctx)); !ok || denial.Outcome != csr.Denied {
			h.Errorf("WaitClient: %v", h.WaitClient(ctx))
		}
	})
}

func TestDueCertificateIsRenewedWhileTheNodeIsMissing(t *testing.T) {
	onHost(t, func(h *host) {
		h.setAddresses("localhost", "10.0.0.1")
		h.boot()
		h.check(h.cluster.DeleteNode(nodeName))
		h.boot()
		h.pass(lifetime + time.Minute)
		h.wantServing("DNS:localhost, IP:10.0.0.1")
		h.wantRequests(2, 2)
		h.wantText(h.Serving().Status().String(), "does not exist")
		h.Serving().Renew()
		h.pass(time.Second)
		h.wantRequests(2, 3)
	})
}

func TestKubeconfigThatNamesTheFirstPairFollowsRotation(t *testing.T) {
	onHost(t, func(h *host) {
		first, prefix := h.issue("system:node:"+nodeName), filepath.Join(h.config.Dir, node.ClientPrefix)
		testfiles.Write(prefix+".crt", pemfile.EncodeCertificates(first.Certificate...))
		testfiles.Write(prefix+".key", testpki.Must(pemfile.EncodeKey(first.PrivateKey)))
		h.dropBootstrap()
		h.edit(h.config.Kubeconfig, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			*user = clientcmdapi.AuthInfo{ClientCertificate: prefix + ".crt", ClientKey: prefix + ".key"}
		})
		h.boot()
		h.wantRequests(0, 1)
		h.wantWorkingKubeconfig()
		h.pass(lifetime + time.Minute)
		h.wantWorkingKubeconfig()
	})
}

func TestLeftoversOfTheKubeconfigGo(t *testing.T) {
	onHost(t, func(h *host) {
		dir := filepath.Dir(h.config.Kubeconfig)
		for _, name := range []string{"kubeconfig", "kubeconfig.replaced-01234567", "other"} {
			testfiles.Write(filepath.Join(dir, "."+name+".certrotor-tmp-ABCDEFGH"))
		}
		h.boot()
		if left := testpki.Must(filepath.Glob(filepath.Join(dir, ".*"))); len(left) != 1 || !strings.Contains(left[0], "other") {
			h.Errorf("left %q", left)
		}
	})
}

func TestOddRootAndMarkedTokenFile(t *testing.T) {
	onHost(t, func(h *host) {
		h.edit(h.config.BootstrapKubeconfig, func(cluster *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			cluster.CertificateAuthorityData = slices.Concat(testpki.OddRoot("odd"), cluster.CertificateAuthorityData)
			file := filepath.Join(h.TempDir(), "token")
			testfiles.Write(file, []byte("\ufeff"+user.Token+"\r\n"))
			*user = clientcmdapi.AuthInfo{TokenFile: file}
		})
		h.boot()
		h.pass(time.Minute)
		h.check(h.Ready())
		if got := h.log.Count("CN=odd"); got != 1 {
			h.Errorf("named the root %d times", got)
		}
	})
}

func TestABootstrapChainIsJudgedByItsIntermediate(t *testing.T) {
	onHost(t, func(h *host) {
		issuer := testpki.NewCA("root").Intermediate("expired", testpki.Valid(-time.Hour, -time.Minute))
		leaf := issuer.Leaf()
		h.edit(h.config.BootstrapKubeconfig, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			*user = clientcmdapi.AuthInfo{ClientCertificateData: slices.Concat(leaf.Cert, issuer.Cert), ClientKeyData: leaf.Key}
		})
		h.boot()
		h.wantText(h.Ready().Error(), "its certificate expired")
	})
}

func TestValidateWritesNothing(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Kubeconfig = filepath.Join(h.config.Dir, "kubeconfig")
		h.check(h.config.Validate())
		if _, err := os.Stat(h.config.Dir); err == nil {
			h.Error("it made the folder")
		}
		h.check(os.Remove(h.config.BootstrapKubeconfig))
		if h.config.Validate() == nil {
			h.Error("it took a missing bootstrap kubeconfig")
		}
	})
}

func TestRESTConfigCarriesStreams(t *testing.T) {
	ca, dir := testpki.NewCA("ca"), t.TempDir()
	server := teststream.Serve(t, ca.Leaf().TLS)
	own := ca.Leaf(func(c *x509.Certificate) { c.Subject.CommonName = "system:node:" + nodeName })
	testfiles.Write(store.Config{Dir: dir, Prefix: node.ClientPrefix}.CurrentPath(), own.Cert, own.Key)
	config := node.Config{Name: nodeName, Dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig"), Logger: new(testrun.Log).Logger(), Dial: new(net.Dialer).DialContext}
	testfiles.Write(config.Kubeconfig, []byte(`{"clusters": [{"name": "c", "cluster": {"server": "`+server.URL+`", "certificate-authority-data": "`+
		base64.StdEncoding.EncodeToString(ca.Cert)+`"}}], "contexts": [{"name": "x", "context": {"cluster": "c"}}], "current-context": "x"}`))
	n := testpki.Must(node.New(config))
	defer n.Close()
	for name, open := range teststream.Clients(t, n.RESTConfig()) {
		if got := open()(); got != own.TLS.Leaf.SerialNumber.String() {
			t.Errorf("%s: the server saw %q", name, got)
		}
	}
}
