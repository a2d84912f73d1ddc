package node_test

import (
	"crypto/x509"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/manager"
)

func TestExpiredWhileOff(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.pass(2 * lifetime)
		h.boot()
		h.check(h.Ready())
		h.wantRequests(2, 2)
	})
}

func TestExpiredDuringAnOutage(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.down.Store(true)
		h.breakConnections()
		h.pass(lifetime + time.Hour)
		h.setAddresses("moved.test")
		h.down.Store(false)
		h.pass(31 * time.Second)
		h.wantServing("DNS:moved.test")
		h.wantRequests(2, 2)
	})
}

func TestClonedImage(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.config.Name = "Node-2"
		h.cluster.SetAddresses("node-2", "two.test")
		h.server.Load().RevokeTokens()
		h.boot()
		h.wantText(h.Ready().Error(), "no usable credentials", `names another node, "node-1"`)
		h.check(h.cluster.DeleteNode("node-2"))
		h.newToken()
		h.pass(2 * time.Second)
		h.wantText(h.Ready().Error(), `the serving certificate names another node, "node-1"`)
		h.cluster.SetAddresses("node-2", "two.test")
		h.check(h.Wait(h.Context()))
		h.wantServing("DNS:two.test")
		h.config.Name = "node-2"
		h.wantWorkingKubeconfig()
	})
}

func TestCertificateFromAnotherCluster(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.plantForeignClient()
		h.setAddresses("new.test")
		h.boot()
		h.pass(7 * time.Second)
		h.wantServing("DNS:new.test")
		if got := h.Client().Status().Rotations; got[manager.Rejected] != 1 {
			h.Errorf("rotations %v", got)
		}
	})
}

func TestClusterRebuiltWithANewCA(t *testing.T) {
	for _, restart := range []bool{false, true} {
		onHost(t, func(h *host) {
			h.boot()
			h.rebuildCluster()
			h.setAddresses("new.test")
			h.pass(time.Minute)
			h.wantText(h.Status().WatchErr.Error(), "unknown authority")
			h.wantServing("DNS:localhost")
			if h.newToken(); restart {
				h.boot()
				h.pass(5 * time.Second)
			}
			h.pass(2 * time.Second)
			h.wantServing("DNS:new.test")
			h.wantRequests(1, 1)
			h.wantWorkingKubeconfig()
			h.check(h.readNode(h.RESTConfig()))
		})
	}
}

func TestServingCertificateFollowsTheClusterToANewCA(t *testing.T) {
	for name, interlude := range map[string]func(*host){
		"while running": func(h *host) { h.pass(time.Minute) },
		"with a restart, and a CA of another name": func(h *host) {
			h.configure(fake.Config{Decide: fake.ApproveAll, Intermediate: true})
			h.config.NoServing = true
			h.boot()
			h.pass(time.Minute)
			h.config.NoServing = false
			h.configure(fake.Config{Decide: fake.ApproveAll})
		},
		"with a restart before the Node is back": func(h *host) {
			h.setAddresses()
			h.pass(time.Minute)
			h.boot()
			h.setAddresses("localhost")
		},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(h *host) {
				h.boot()
				h.rebuildCluster()
				h.newToken()
				interlude(h)
				h.boot()
				_, err := h.Serving().Current().Leaf.Verify(x509.VerifyOptions{Roots: h.cluster.Roots()})
				h.check(err)
				h.wantRequests(1, 1)
			})
		})
	}
}

func TestAServingCAOfItsOwnCausesNoRequest(t *testing.T) {
	onHost(t, func(h *host) {
		h.setAddresses()
		h.boot()
		h.configure(fake.Config{Decide: fake.ApproveAll, Intermediate: true})
		h.setAddresses("localhost")
		h.configure(fake.Config{Decide: fake.ApproveAll})
		h.pass(time.Minute)
		h.Client().Renew()
		h.pass(time.Minute)
		h.boot()
		h.wantRequests(2, 1)
	})
}

func TestAPassing401DestroysNothing(t *testing.T) {
	for _, lasts := range []time.Duration{3 * time.Second, 20 * time.Second, 10 * time.Minute} {
		onHost(t, func(h *host) {
			h.boot()
			pair, kubeconfig := h.Client().Current(), testfiles.Read(h.config.Kubeconfig)
			h.configure(fake.Config{Fault: func(fake.Call) error { return apierrors.NewUnauthorized("") }})
			h.cluster.CloseWatches()
			h.pass(lasts)
			h.check(h.Ready())
			h.configure(fake.Config{Decide: fake.ApproveAll})
			h.pass(time.Minute)
			h.wantRequests(1, 1)
			if h.Client().Current() != pair || !slices.Equal(kubeconfig, testfiles.Read(h.config.Kubeconfig)) || h.Client().Status().State != manager.Idle {
				h.Errorf("after %v of 401s: %s", lasts, h.Client().Status())
			}
		})
	}
}

func TestNoUsableCredentials(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.pass(2 * lifetime)
		h.server.Load().RevokeTokens()
		h.boot()
		h.wantText(h.Client().Status().String(), "no usable credentials", "(401)", "its certificate expired")
		h.pass(time.Hour)
		if got := h.log.Count("no usable credentials"); got != 1 {
			h.Errorf("said so %d times", got)
		}
		h.check(os.Remove(h.config.BootstrapKubeconfig))
		h.pass(time.Minute)
		h.wantText(h.Client().Status().String(), "no usable credentials", h.config.BootstrapKubeconfig)
		h.newToken()
		h.pass(2 * time.Second)
		h.check(h.Ready())
	})
}

func TestBootstrapFromACertificate(t *testing.T) {
	onHost(t, func(h *host) {
		h.edit(h.config.BootstrapKubeconfig, func(_ *clientcmdapi.Cluster, user *clientcmdapi.AuthInfo) {
			h.embed(user, h.issue("shared-bootstrapper"))
		})
		h.boot()
		h.check(h.Ready())
		if h.wantWorkingKubeconfig(); strings.Contains(string(testfiles.Read(h.config.Kubeconfig)), "client-key-data") {
			h.Error("the kubeconfig has the bootstrap key")
		}
	})
}

func TestPendingBootstrapSurvivesRestarts(t *testing.T) {
	onHost(t, func(h *host) {
		h.configure(fake.Config{})
		for range 5 {
			h.boot()
		}
		h.pass(time.Hour)
		h.wantRequests(1, 0)
		h.configure(fake.Config{Decide: fake.ApproveAll})
		h.check(h.cluster.Approve(h.cluster.Requests()[0].Name))
		h.pass(time.Second)
		h.check(h.Ready())
	})
}
