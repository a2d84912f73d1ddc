package node_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/node"
)

func TestFromATokenToBothCertificates(t *testing.T) {
	onHost(t, func(h *host) {
		h.check(h.cluster.DeleteNode(nodeName))
		h.boot()
		h.wantRequests(1, 0)
		h.wantText(h.Ready().Error(), "no serving certificate", "the Node node-1 does not exist")
		h.setAddresses()
		ctx, cancel := context.WithTimeout(h.Context(), time.Minute)
		defer cancel()
		err := h.Wait(ctx)
		if h.wantText(err.Error(), "has no address"); !errors.Is(err, context.DeadlineExceeded) {
			h.Errorf("Wait: %v", err)
		}

		h.setAddresses("localhost")
		h.check(h.Wait(h.Context()))
		h.wantServing("DNS:localhost")
		h.wantWorkingKubeconfig()
		h.boot()
		h.wantRequests(1, 1)
		if status := h.Status(); status != (node.Status{}) {
			h.Errorf("status %+v", status)
		}
	})
}

func TestRotatesUnderItsOwnIdentityWhileAClientCalls(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.check(os.Remove(h.config.BootstrapKubeconfig))
		config := h.RESTConfig()
		for range 3 * lifetime / (10 * time.Minute) {
			h.pass(10 * time.Minute)
			h.check(h.readNode(config))
			h.check(h.Ready())
		}
		for _, m := range []*manager.Manager{h.Client(), h.Serving()} {
			if s := m.Status(); s.Rotations[manager.Due] < 3 || s.Rotations[manager.Due] > 4 || len(s.Failures) > 0 {
				h.Errorf("rotations %v, failures %v", s.Rotations, s.Failures)
			}
		}
		h.wantWorkingKubeconfig()
	})
}

func TestARotationTakesTwoCalls(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.configure(fake.Config{Decide: fake.ApproveAll, Delay: time.Second})
		for _, rotate := range []func(){h.Client().Renew, h.Serving().Renew, func() { h.setAddresses("new.test") }} {
			h.takeCalls()
			rotate()
			h.pass(10 * time.Second)
			if calls := h.takeCalls(); !slices.Equal(calls, []string{"create csr", "watch csr"}) {
				h.Errorf("calls %q", calls)
			}
		}
		h.wantRequests(2, 3)
	})
}

func TestIdleNodeOnlyRenewsItsWatch(t *testing.T) {
	onHost(t, func(h *host) {
		h.boot()
		h.takeCalls()
		changed := h.Serving().StatusChanged()
		for range 360 {
			h.pass(10 * time.Second)
			h.setAddresses("localhost")
		}
		calls := h.takeCalls()
		if len(calls) > 12 || slices.ContainsFunc(calls, func(call string) bool { return call != "watch nodes" }) {
			h.Errorf("calls in an idle hour: %q", calls)
		}
		select {
		case <-changed:
			h.Error("a heartbeat changed the status")
		default:
		}
	})
}

func TestWithoutAServingCertificate(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.NoServing = true
		h.boot()
		h.check(h.Ready())
		h.wantRequests(1, 0)
		if h.Serving() != nil {
			h.Error("there is a serving manager")
		}
	})
}

func TestWithAKubeconfigThatSomeoneElseKeeps(t *testing.T) {
	onHost(t, func(h *host) {
		external := filepath.Join(h.TempDir(), "client.pem")
		h.kubeconfigWithCertificateFile(external)
		before := testfiles.Read(h.config.Kubeconfig)
		h.config.NoClient = true
		h.boot()
		h.wantServing("DNS:localhost")

		h.pass(lifetime / 2)
		h.writePair(external, h.issue("system:node:"+nodeName))
		h.pass(lifetime * 3 / 4)
		h.setAddresses("new.test")
		h.wantServing("DNS:new.test")
		if h.Client() != nil || !slices.Equal(before, testfiles.Read(h.config.Kubeconfig)) {
			h.Error("the node took the kubeconfig over")
		}
	})
}

func TestOneWriterAtATime(t *testing.T) {
	onHost(t, func(h *host) {
		unused, err := node.New(h.config)
		h.check(err)
		unused.Close()
		h.boot()
		h.Close()
		if _, err := node.New(h.config); err == nil || !strings.Contains(err.Error(), "another process") {
			h.Errorf("a second node: %v", err)
		}
		if h.Node.Run(h.Context()) == nil {
			h.Error("Run ran twice")
		}
	})
}

func TestNewNamesTheMistake(t *testing.T) {
	for want, spoil := range map[string]func(*node.Config){
		"no folder":                 func(c *node.Config) { c.Dir = "" },
		"no kubeconfig is named":    func(c *node.Config) { c.Kubeconfig = "" },
		"keep at least one":         func(c *node.Config) { c.NoClient, c.NoServing = true, true },
		"cannot be the name":        func(c *node.Config) { c.Name = "a b" },
		"name two files":            func(c *node.Config) { c.Kubeconfig = c.BootstrapKubeconfig },
		"no pod's service account":  func(c *node.Config) { t.Setenv("KUBERNETES_SERVICE_HOST", ""); c.NoClient, c.Kubeconfig = true, "" },
		"must work as it is":        func(c *node.Config) { c.NoClient = true },
		"name a bootstrap":          func(c *node.Config) { c.BootstrapKubeconfig = "" },
		"is not a file":             func(c *node.Config) { c.Kubeconfig = filepath.Dir(c.Kubeconfig) },
		"a folder that this user":   func(c *node.Config) { c.Dir = filepath.Join(c.BootstrapKubeconfig, "pki") },
		"leads to no server":        func(c *node.Config) { testfiles.Write(c.BootstrapKubeconfig) },
		"not a kubeconfig":          func(c *node.Config) { testfiles.Write(c.BootstrapKubeconfig, []byte("token: [secret")) },
		"4 MiB":                     func(c *node.Config) { testfiles.Write(c.BootstrapKubeconfig, make([]byte, 5<<20)) },
		"key type":                  func(c *node.Config) { c.KeyType = "dsa" },
		"10 minutes":                func(c *node.Config) { c.Lifetime = time.Minute },
		`type "Public" is unknown`:  func(c *node.Config) { c.Addresses.Types = []corev1.NodeAddressType{"Public"} },
		`the extra name "*.a.test"`: func(c *node.Config) { c.Addresses.Extra = []string{"*.a.test"} },
	} {
		onHost(t, func(h *host) {
			spoil(&h.config)
			if _, err := node.New(h.config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
				h.Errorf("got %v, want %q", err, want)
			}
		})
	}
}
