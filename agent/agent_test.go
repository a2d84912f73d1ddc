package agent_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

func bundle(from, to string) agent.Trust {
	return agent.Trust{Config: trust.Config{Sources: []trust.Source{trust.Source("file:" + from)}, Targets: []trust.Target{trust.Target("file:" + to)}}}
}

func TestEntriesAskAsTheNodeUnlessTheyHaveCredentials(t *testing.T) {
	h, db, own, ca := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("db"), serving("own"), testpki.NewCA("ours")
	db.Output.Dir, own.Credentials = h.path("out"), kubeconfig(h.path("bootstrap"))
	config := h.config(db, own)
	testfiles.Write(h.path("ca.crt"), ca.Cert)
	config.Trust = []agent.Trust{bundle(h.path("ca.crt"), h.path("bundle.crt"))}
	if err := h.once(t.Context(), config); err != nil {
		t.Fatal(err)
	}
	users := map[string]string{}
	for _, request := range h.cluster.Requests() {
		users[request.Spec.SignerName] = request.Spec.Username
	}
	if users["example.com/db"] != "system:node:n1" || !strings.HasPrefix(users["example.com/own"], "system:bootstrap:") {
		t.Errorf("the requests came from %v", users)
	}
	if pair := testpki.Must(pemfile.LoadPair(h.path("out/tls.crt"), h.path("out/tls.key"))); pair.Leaf.DNSNames[0] != "db.test" {
		t.Errorf("the output is for %v", pair.Leaf.DNSNames)
	}
	if !bytes.Equal(testfiles.Read(h.path("bundle.crt")), ca.Cert) {
		t.Error("the bundle is not in place")
	}

	// A restart serves before it runs, and asks for nothing.
	h.Agent = testpki.Must(agent.New(config))
	testpki.Must(h.Current("db"))
	testpki.Must(0, h.Once(t.Context()))
	h.wantRequests(4)
	wantError(t, h.Run(t.Context()), "already been run")
}

func TestAFaultHoldsUpNoOtherEntry(t *testing.T) {
	h := newHost(t, fake.Config{Decide: func(request *certv1.CertificateSigningRequest) fake.Verdict {
		if request.Spec.SignerName == "example.com/denied" {
			return fake.Denied
		}
		return fake.Approved
	}})
	unmounted, noCredentials := serving("unmounted"), serving("no-credentials")
	unmounted.Dir, noCredentials.Credentials = h.path("obstacle/pki"), kubeconfig(h.path("later"))
	testfiles.Write(h.path("obstacle"))
	config := h.config(unmounted, noCredentials, serving("denied"), serving("db"))
	config.Trust = []agent.Trust{bundle(h.path("later.crt"), h.path("bundle.crt"))}
	h.start(config)
	testrun.Await(t, "the sound entries", func() bool {
		return h.gauge("agent_entry_ready", "db") == 1 && h.gauge("agent_entry_ready", "node") == 1
	})
	h.awaitNotReady("was denied")
	for _, name := range []string{"unmounted", "no-credentials", "denied", "trust-1"} {
		if wantError(t, h.Ready(), name+": "); h.gauge("agent_entry_ready", name) != 0 {
			t.Errorf("%s counts as ready", name)
		}
	}

	testpki.Must(0, os.Remove(h.path("obstacle")))
	testfiles.Write(h.path("later"), h.server.BootstrapKubeconfig())
	testfiles.Write(h.path("later.crt"), testpki.NewCA("ours").Cert)
	h.cluster.Configure(fake.Config{Decide: fake.ApproveAll})
	testpki.Must(0, h.Renew("denied"))
	h.awaitReady()
	wantError(t, h.Renew("unknown"), `no certificate named "unknown"`)
}

func TestABundleIsKeptThoughNoCertificateCanStart(t *testing.T) {
	h, db := newHost(t, fake.Config{Decide: fake.ApproveAll}), serving("db")
	db.Credentials = kubeconfig(h.path("later"))
	config := h.config(db)
	config.Node, config.Trust = nil, []agent.Trust{bundle(h.path("ca.crt"), h.path("bundle.crt"))}
	testfiles.Write(h.path("ca.crt"), testpki.NewCA("ours").Cert)
	h.start(config)
	testrun.Await(t, "the bundle", func() bool { return h.gauge("agent_entry_ready", "trust-1") == 1 })
	testfiles.Write(h.path("later"), h.server.BootstrapKubeconfig())
	h.awaitReady()
	_, err := agent.New(config)
	wantError(t, err, "another process already keeps")
}

func TestUpdateAsksOnlyForWhatHasChanged(t *testing.T) {
	h := newHost(t, fake.Config{Decide: fake.ApproveAll})
	same, renamed, moved := serving("same"), serving("renamed"), serving("moved")
	h.start(h.config(same, renamed, moved, serving("removed")))
	h.awaitReady()
	before := testpki.Must(h.Current("same"))

	renamed.Template.DNSNames, moved.Output.Dir = []string{"new.test"}, h.path("out")
	testpki.Must(0, h.Update(h.config(serving("added"), same, renamed, moved)))
	testrun.Await(t, "the new name", func() bool { return testpki.Must(h.Current("renamed")).Leaf.DNSNames[0] == "new.test" })
	h.awaitReady()
	h.wantRequests(2 + 4 + 2)
	if _, kept := h.Status()["removed"]; kept || testfiles.Read(h.path("pki/removed-current.pem")) == nil {
		t.Error("the removed entry still runs, or its file is gone")
	}
	if testpki.Must(h.Current("same")) != before || testfiles.Read(h.path("out/tls.crt")) == nil {
		t.Error("the unchanged entry has started again, or the new output is missing")
	}

	// Neither a mistake nor an entry that cannot start changes anything.
	wantError(t, h.Update(h.config(same, same)), "already belongs")
	moved.Output.Dir = h.path("bootstrap/out")
	wantError(t, h.Update(h.config(moved)), "moved: the output folder")
	h.awaitReady()
	if len(h.Status()) != 6 {
		t.Errorf("the agent keeps %v", h.Status())
	}
	h.wantRequests(8)
}

func TestEntriesFollowAChangedNode(t *testing.T) {
	h := newHost(t, fake.Config{Decide: fake.ApproveAll})
	h.start(h.config(serving("db")))
	h.awaitReady()
	config := h.config(serving("db"))
	config.Node.KeyType = csr.P384
	testpki.Must(0, h.Update(config))
	before := testpki.Must(h.Current("db"))
	testpki.Must(0, h.Renew("db"))
	testrun.Await(t, "the renewal", func() bool { return testpki.Must(h.Current("db")) != before })
	h.wantRequests(4)
}

func TestMistakesAreRefusedBeforeAnyWrite(t *testing.T) {
	h := newHost(t, fake.Config{})
	for want, edit := range map[string]func(first, second *agent.Certificate){
		`the name "first"`:          func(_, c *agent.Certificate) { c.Name = "FIRST" },
		`the name "kubelet-client"`: func(_, c *agent.Certificate) { c.Name = "kubelet-client" },
		"cannot start a file name":  func(_, c *agent.Certificate) { c.Name = "../up" },
		"tls.crt already belongs":   func(a, b *agent.Certificate) { a.Output.Dir, b.Output.Dir = h.path("out"), h.path("out")+"/../out/" },
		"the address 127.0.0.1:1":   func(a, b *agent.Certificate) { a.Output.Serve, b.Output.Serve = "127.0.0.1:1", "127.0.0.1:1" },
		"the Secret a/b": func(a, b *agent.Certificate) {
			a.Secret.Namespace, a.Secret.Name = "a", "b"
			b.Secret = a.Secret
		},
		"cannot name a Secret":  func(_, c *agent.Certificate) { c.Secret.Name = "b" },
		"the template is empty": func(_, c *agent.Certificate) { c.Template = csr.Template{} },
	} {
		first, second := serving("first"), serving("second")
		edit(&first, &second)
		_, err := agent.New(h.config(first, second))
		wantError(t, err, want)
		if inEntry, ok := errors.AsType[*agent.EntryError](err); !ok || inEntry.Index != 1 {
			t.Errorf("%v does not point at the second entry", err)
		}
	}
	if entries := testpki.Must(os.ReadDir(h.root)); len(entries) != 1 {
		t.Errorf("the folder holds %v", entries)
	}
}

func TestABundleCannotTakeTheMetricsOfTheNodesCAs(t *testing.T) {
	config := newHost(t, fake.Config{}).config()
	config.Trust = []agent.Trust{bundle("ca.crt", "bundle.crt")}
	config.Trust[0].Name, config.Node.CAFrom = "ca-from", config.Trust[0].Sources
	wantError(t, config.Validate(), `the name "ca-from" already belongs`)
}

func TestOnceTellsOfTheCleanerAndTakesUpALateApproval(t *testing.T) {
	h, db := newHost(t, fake.Config{}), serving("db")
	db.Credentials = kubeconfig(h.path("bootstrap"))
	config := h.config(db)
	config.Node = nil
	giveUp := func() (request string) {
		ctx, cancel := context.WithCancel(t.Context())
		ended := make(chan error)
		h.Agent = testpki.Must(agent.New(config))
		go func() { ended <- h.Once(ctx) }()
		testrun.Await(t, "the request", func() bool { return h.Status()["db"].Stage != "" })
		cancel()
		wantError(t, <-ended, "deletes a request an hour after its approval")
		return h.cluster.Requests()[0].Name
	}
	first := giveUp()
	testpki.Must(0, h.cluster.Approve(first))
	testpki.Must(0, h.cluster.Delete(first))
	if again := giveUp(); again != first {
		t.Errorf("%s came back as %s", first, again)
	}
	testpki.Must(0, h.cluster.Approve(first))
	testpki.Must(0, h.once(t.Context(), config))
	h.wantRequests(1)
}

func TestLeftoversOfAKillAreRemoved(t *testing.T) {
	h := newHost(t, fake.Config{Decide: fake.ApproveAll})
	leftover := h.path("pki/..kubelet-client-status.json.certrotor-tmp-ABCDEFGH")
	testfiles.Write(leftover)
	testpki.Must(0, h.once(t.Context(), h.config()))
	if _, err := os.Stat(leftover); err == nil {
		t.Error("the temporary file is still there")
	}
}
