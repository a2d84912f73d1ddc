//go:build e2e

package e2e

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

// A mount namespace of its own gives the agent a pod's files.
func TestAgentWithAPodsServiceAccount(t *testing.T) {
	f := newFleet(t, controlplane.Options{})
	f.approveServing(t)
	f.Kubectl("create", "serviceaccount", "agent")
	f.Kubectl("create", "clusterrole", "agent", "--verb", "create,get,list,watch", "--resource", "nodes,certificatesigningrequests")
	f.Kubectl("create", "clusterrolebinding", "agent", "--clusterrole", "agent", "--serviceaccount", "default:agent")
	m, account := f.newMachine(t, "localhost"), t.TempDir()
	testfiles.Write(account+"/token", []byte(f.Kubectl("create", "token", "agent")))
	testfiles.Write(account+"/ca.crt", f.CA.Cert)

	const script = `mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io && ln -s "$0" /var/run/secrets/kubernetes.io/serviceaccount && exec "$@"`
	cmd := exec.Command("unshare", "--map-root-user", "--mount", "sh", "-c", script, account,
		binary, "agent", "--rotate-certificates=false", "--node-name", m.name, "--cert-dir", m.dir, "--serve", m.addr)
	host, port, _ := net.SplitHostPort(strings.TrimPrefix(f.URL, "https://"))
	cmd.Env = append(os.Environ(), "KUBERNETES_SERVICE_HOST="+host, "KUBERNETES_SERVICE_PORT="+port)
	controlplane.StartProcess(t, cmd)
	m.awaitServing("localhost")
	if filer := m.requests(servingSigner)[0].Spec.Username; filer != "system:serviceaccount:default:agent" {
		t.Errorf("%s filed the request", filer)
	}
}
