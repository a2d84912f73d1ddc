package node_test

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestRestartDuringAnOutage(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.stop()
		h.down.Store(true)
		h.setAddresses("new.test")
		h.boot()
		h.check(h.Ready())
		h.pass(time.Hour)
		h.wantServing("DNS:localhost")
		h.wantText(h.Serving().Status().String(), "cannot read the Node", "refused")
		h.down.Store(false)
		h.pass(31 * time.Second)
		h.wantServing("DNS:new.test")
		h.wantRequests(1, 2)
	})
}

func TestLostWatchesMissNoChange(t *testing.T) {
	for name, lose := range map[string]func(*host){
		"closed": func(h *host) { h.cluster.CloseWatches() },
		"410":    func(h *host) { h.cluster.ExpireWatches() },
		"broken": (*host).breakConnections,
		"silent": func(h *host) { h.eachConn(func(conn *mutableConn) { conn.silent.Store(true) }) },
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(h *host) {
				h.boot()
				h.pass(time.Minute)
				lose(h)
				h.setAddresses("new.test")
				h.pass(30 * time.Second)
				h.wantServing("DNS:new.test")
				h.wantRequests(1, 2)
			})
		})
	}
}

func TestRetryAfterIsObeyed(t *testing.T) {
	onHost(t, func(h *host) {
		h.configure(fake.Config{Fault: func(fake.Call) error { return apierrors.NewTooManyRequests("", 120) }})
		h.boot()
		h.configure(fake.Config{Decide: fake.ApproveAll})
		h.pass(119 * time.Second)
		if calls := h.takeCalls(); len(calls) != 1 {
			h.Errorf("calls %q", calls)
		}
		h.pass(31 * time.Second)
		h.check(h.Ready())
	})
}

func TestFollowsTheServerToANewAddress(t *testing.T) {
	move := func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
		cluster.Server = "https://localhost:6443"
	}
	for _, edited := range []string{"kubeconfig", "bootstrap"} {
		onHost(t, func(h *host) {
			h.boot()
			config := h.RESTConfig()
			h.only.Store(new("localhost:6443"))
			h.breakConnections()
			h.setAddresses("new.test")
			h.pass(time.Minute)
			h.edit(filepath.Join(filepath.Dir(h.config.Kubeconfig), edited), move)
			h.pass(2 * time.Second)
			h.wantServing("DNS:new.test")
			h.wantRequests(1, 2)
			h.check(h.readNode(config))
			h.wantWorkingKubeconfig()
		})
	}
}

func TestAnOutageDoesNotLeadBackToAnOldBootstrapServer(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.edit(h.config.Kubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			cluster.Server = "https://localhost:6443"
		})
		before := testfiles.Read(h.config.Kubeconfig)
		h.only.Store(new("fake.invalid:443"))
		h.boot()
		h.pass(time.Hour)
		if !slices.Equal(before, testfiles.Read(h.config.Kubeconfig)) {
			h.Error("the operator's server was replaced")
		}
	})
}

func TestFollowsTheCAFile(t *testing.T) {
	onHost(t, func(h *host) {
		file := filepath.Join(filepath.Dir(h.config.Kubeconfig), "ca.crt")
		testfiles.Write(file, h.cluster.CABundle())
		h.edit(h.config.BootstrapKubeconfig, func(cluster *clientcmdapi.Cluster, _ *clientcmdapi.AuthInfo) {
			cluster.CertificateAuthority, cluster.CertificateAuthorityData = "ca.crt", nil
		})
		h.boot()
		testfiles.Write(file, testpki.NewCA("old").Cert)
		h.boot()
		h.setAddresses("new.test")
		h.wantServing("DNS:localhost")
		testfiles.Write(file, []byte("\ufeff"), h.cluster.CABundle())
		h.pass(10 * time.Second)
		h.wantServing("DNS:new.test")
	})
}

func TestAGoodListEndsNoOtherBackoff(t *testing.T) {
	for _, refusal := range []error{apierrors.NewTooManyRequests("", 1), apierrors.NewInternalError(fake.ErrLostReply)} {
		onHost(t, func(h *host) {
			h.boot()
			h.configure(fake.Config{Fault: func(call fake.Call) error {
				switch call.Verb {
				case "watch":
					return refusal
				case "create":
					return apierrors.NewInternalError(fake.ErrLostReply)
				}
				return nil
			}})
			h.Serving().Renew()
			h.cluster.CloseWatches()
			h.pass(time.Minute)
			h.takeCalls()
			h.pass(time.Hour)
			// The longest back-off allows 160 an hour.
			if creates := len(slices.DeleteFunc(h.takeCalls(), func(call string) bool { return call != "create csr" })); creates < 140 || creates > 180 {
				h.Errorf("%d creates in an hour", creates)
			}
		})
	}
}
