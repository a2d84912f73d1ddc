package agent_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

// inFleet returns the node as the operator sees it, with the cluster's own CA in both gates.
func (h *host) inFleet() fleet.Finding {
	view := testpki.Must(fleet.NewView(agent.Static{Config: h.server.RESTConfig()}.RESTConfig, ""))
	view.Follow(h.t.Context(), func() bool { return false })
	cas := testpki.Must(pemfile.ParseBundle(h.cluster.CABundle())).Certificates
	return fleet.Judge(testpki.Must(view.Nodes()), fleet.Gates{Trusts: cas, IssuedBy: cas}, time.Now())[0]
}

func (h *host) replaceServing(parts ...[]byte) {
	testpki.Must(0, os.Remove(h.path("pki/kubelet-server-current.pem")))
	testfiles.Write(h.path("pki/kubelet-server-current.pem"), parts...)
}

func TestALastingFaultReachesStatusTheReportAndTheGates(t *testing.T) {
	foreign := testpki.NewCA("other").Leaf()
	for why, cause := range map[string]func(*host, *agent.Config){
		"does not exist": func(h *host, c *agent.Config) {
			c.Trust = []agent.Trust{{Config: trust.Config{Sources: []trust.Source{"configmap:a/b/c"}}}}
		},
		"expired": func(h *host, c *agent.Config) {
			testfiles.Write(h.path("ca"), testpki.NewCA("ending", testpki.Valid(-time.Hour, 3*time.Second)).Cert)
			c.Trust = []agent.Trust{bundle(h.path("ca"), h.path("out"))}
		},
		"has not succeeded yet": func(_ *host, c *agent.Config) { c.Node.Output.Commands = []string{"sleep 28"} },
		"exit status 3":         func(_ *host, c *agent.Config) { c.Node.Output.Commands = []string{"echo hunter2; exit 3"} },
		"no valid serving certificate": func(h *host, c *agent.Config) {
			c.Node.NoServing, c.KeyPair = true, &agent.KeyPair{CertFile: h.path("missing")}
		},
		"also rotates": func(h *host, c *agent.Config) {
			testpki.Must(0, h.once(h.t.Context(), *c))
			testfiles.Write(h.path("config.yaml"), []byte("serverTLSBootstrap: true\n"))
			h.replaceServing(foreign.Cert, foreign.Key)
		},
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			h := newHost(t, fake.Config{Decide: fake.ApproveAll})
			config := h.config()
			config.Node.Report = true
			cause(h, &config)
			h.start(config)
			testrun.Await(t, "the report", func() bool {
				time.Sleep(100 * time.Millisecond)
				return strings.Contains(fmt.Sprint(h.inFleet().Why), why)
			})
			if f := h.inFleet(); len(f.Unmet) == 0 || strings.Contains(fmt.Sprint(f.Why), "hunter2") {
				t.Errorf("the gates say %q, and the report %q", f.Unmet, f.Why)
			}
			testrun.Await(t, "status", func() bool { return strings.Contains(fmt.Sprint(h.findings()), why) })
		})
	}
}

func TestAReplacedFileOrARefusedCertificateIsNotReady(t *testing.T) {
	foreign := testpki.NewCA("other").Leaf()
	for why, cause := range map[string]func(*host){
		"another program": func(h *host) { h.replaceServing(foreign.Cert, foreign.Key) },
		"rejected": func(h *host) {
			h.cluster.Configure(fake.Config{Fault: func(fake.Call) error { return apierrors.NewUnauthorized("no") }})
			h.cluster.CloseWatches()
		},
	} {
		t.Run(why, func(t *testing.T) {
			t.Parallel()
			h := newHost(t, fake.Config{Decide: fake.ApproveAll})
			h.start(h.config())
			h.awaitReady()
			cause(h)
			h.awaitNotReady(why)
		})
	}
}

func TestARestoredPairWithOtherNamesIsWrittenAgain(t *testing.T) {
	t.Parallel()
	h := newHost(t, fake.Config{Decide: fake.ApproveAll, Backdate: time.Minute})
	h.start(h.config())
	h.awaitReady()
	file := h.path("pki/kubelet-server-current.pem")
	hasNewName := func() bool {
		pair, _ := pemfile.LoadPair(file, file)
		return pair != nil && pair.Leaf.VerifyHostname("192.0.2.9") == nil
	}
	old := testfiles.Read(file)
	h.cluster.Configure(fake.Config{Decide: fake.ApproveAll})
	h.cluster.SetAddresses("n1", "192.0.2.9")
	testrun.Await(t, "the new name", hasNewName)
	h.replaceServing(old)
	testrun.Await(t, "the new name again", hasNewName)
}

func TestOnceFailsForARefusedBundleAndStatusRemembers(t *testing.T) {
	t.Parallel()
	h := newHost(t, fake.Config{Decide: fake.ApproveAll})
	config := h.config()
	testfiles.Write(h.path("ca"), testpki.NewCA("wrong").Cert)
	config.Node.CAFrom = []trust.Source{trust.Source("file:" + h.path("ca"))}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	wantError(t, h.once(ctx, config), "does not verify")
	if f := h.findings()["kubelet-client"]; f.Health != inspect.Attention {
		t.Errorf("%+v", f)
	}
}

func TestARestartRemembersThatTheCAIsEnding(t *testing.T) {
	t.Parallel()
	var issued atomic.Int64
	end := time.Now().Add(48 * time.Hour)
	h := newHost(t, fake.Config{Decide: fake.ApproveAll, Edit: func(c *x509.Certificate) {
		c.NotBefore, c.NotAfter = c.NotBefore.Add(time.Duration(issued.Add(1))*time.Second), end
	}})
	warns := func() bool { return strings.Contains(fmt.Sprint(h.Conditions().Err(health.Attention)), "db: the CA") }
	stop := h.start(h.config(serving("db")))
	h.awaitReady()
	testpki.Must(0, h.Renew("db"))
	testrun.Await(t, "the warning", warns)
	stop()
	if h.start(h.config(serving("db"))); !warns() {
		t.Error(h.Conditions())
	}
}
