//go:build e2e

package e2e

import (
	"bytes"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/swtpm"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestAHostWithItsKeysInATPM(t *testing.T) {
	chip, cluster := swtpm.Start(t), controlplane.Start(t, controlplane.Options{})
	cluster.Kubectl("apply", "--kustomize", "../deploy/hosts")
	hosts := func(args ...string) []byte {
		return testpki.Must(exec.Command(binary, slices.Concat([]string{"hosts"}, args, []string{"--kubeconfig", cluster.AdminKubeconfig})...).Output())
	}
	f := fleet{cluster, hosts("kubeconfig")}
	m := f.newMachine(t, "tpm.test")
	testfiles.Write(m.path("host.pub"), testpki.Must(exec.Command(binary, "hosts", "key", "--host-key", "tpm:"+chip.Socket).Output()))
	hosts("add", m.name, m.path("host.pub"))
	start(t, "approve", "--hosts", "--kubeconfig", cluster.AdminKubeconfig, "--allow-cidr", "192.0.2.0/24", "--allow-dns", "tpm.test")
	flags := []string{"--host-key", "tpm:" + chip.Socket, "--key-type", "tpm", "--exec", "touch " + m.path("reloaded")}
	wantRequests := func(each int) {
		t.Helper()
		if client, serving := len(m.requests(clientSigner)), len(m.requests(servingSigner)); client != each || serving != each {
			t.Fatalf("%d client and %d serving requests, want %d of each", client, serving, each)
		}
	}

	// The serving request shows that the API server takes a handshake from the TPM.
	first := m.boot(flags...).awaitServing("tpm.test")
	controlplane.Await(t, "the hook", func() bool { return testfiles.Read(m.path("reloaded")) != nil })
	for _, kind := range []string{"client", "server"} {
		file := testfiles.Read(m.path("kubelet-" + kind + "-current.pem"))
		if bytes.Count(file, []byte("PRIVATE KEY")) != 2 || !bytes.Contains(file, []byte("BEGIN TSS2 PRIVATE KEY")) {
			t.Errorf("the %s key is not in the TPM alone", kind)
		}
	}
	if out, err := exec.Command(m.Bin+"/kubectl", "--kubeconfig", m.path("kubeconfig"), "--cache-dir", t.TempDir(), "auth", "whoami").CombinedOutput(); err == nil {
		t.Errorf("the docs say that kubectl cannot use the key, but it is %s", out)
	}

	// A missing TPM is named, and loses nothing.
	m.Kill()
	chip.Stop()
	m.boot(flags...)
	controlplane.Await(t, "the status to name the TPM", func() bool {
		finding := m.status("server", "--offline")
		return finding.Health == inspect.Invalid && strings.Contains(strings.Join(finding.Problems, ""), chip.Socket+" is missing")
	})
	chip.Resume()
	if !m.awaitServing("tpm.test").Equal(first) {
		t.Error("the certificate has changed")
	}
	wantRequests(1)
	if out, code := run(t, "renew", m.dir); code != 0 {
		t.Fatal(out)
	}
	wantRequests(2)

	// A cleared TPM has lost both keys, and the host gets new ones by itself.
	m.Terminate()
	chip.Run("tpm2_clear")
	if out, err := m.command(append(flags, "--once", "--timeout", "1m")...).CombinedOutput(); err != nil || !bytes.Contains(out, []byte("the TPM was cleared")) {
		t.Fatalf("%v\n%s", err, out)
	}
	m.boot(flags...).awaitServing("tpm.test")
	m.awaitLog(`msg="the certificate is valid" certificate=serving`)
	wantRequests(3)
	m.Terminate()
	chip.WantNoHandles()
}
