//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/node"
)

// An operator follows docs/rollover.md on a control plane whose files have kubeadm's names.
type operator struct {
	*controlplane.Cluster
	t   testing.TB
	dir string
}

func newOperator(t testing.TB, cluster *controlplane.Cluster) operator {
	o := operator{cluster, t, t.TempDir()}
	check(t, os.Mkdir(o.dir+"/pki", 0o700))
	testfiles.Write(o.dir+"/pki/ca.key", cluster.CA.Key)
	for name, ours := range map[string]string{
		"ca.crt": "client-ca.crt", "apiserver.crt": "api.crt", "apiserver.key": "api.key", "signer.crt": "signer.crt", "signer.key": "signer.key",
	} {
		check(t, os.Symlink(filepath.Join(cluster.Dir, ours), filepath.Join(o.dir, "pki", name)))
	}
	o.sh("kubectl apply -k " + testpki.Must(filepath.Abs("../deploy/ca-reader")) + "; kubectl -n kube-system create configmap ca-bundle --from-file pki/ca.crt")
	return o
}

// sh returns the output of a script that must succeed.
func (o operator) sh(script string) string {
	o.t.Helper()
	ctx, cancel := context.WithTimeout(o.t.Context(), 20*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.WaitDelay = o.dir, time.Second
	cmd.Env = append(os.Environ(), "HOME="+o.dir, "KUBECONFIG="+o.AdminKubeconfig, "PATH="+filepath.Dir(binary)+":"+o.Bin+":"+os.Getenv("PATH"))
	out, err := cmd.CombinedOutput()
	if err != nil {
		o.t.Fatalf("%v:\n%s", err, out[max(0, len(out)-4000):])
	}
	return string(out)
}

// rolloverScript is the page's commands in one language, after its first block with a path of ours.
func rolloverScript(language string) string {
	first := codeBlocks("../docs/rollover.md", "sh")[0]
	rest := strings.TrimPrefix(strings.Join(codeBlocks("../docs/rollover.md", language), ""), first)
	return strings.Replace(first, "PKI=/etc/kubernetes/pki", "PKI=pki", 1) + rest
}

func TestRollover(t *testing.T) {
	rig := newApproverRig(t)
	o := newOperator(t, rig.Cluster)
	rig.Kubectl("apply", "--kustomize", "../deploy/hosts")
	rig.launchReady("--hosts")
	f := fleet{rig.Cluster, []byte(o.sh("certrotor hosts kubeconfig 2>/dev/null"))}
	boot := func(m *machine) {
		m.boot("--host-key", m.path("host.key"), "--report", "--ca-from", "configmap:kube-system/ca-bundle/ca.crt", "--client-ca-file", m.path(node.CAFile))
	}
	var machines []*machine
	for i := range 21 {
		ip := fmt.Sprint("127.0.1.", 1+i)
		m := f.newMachine(t, ip)
		m.addr = strings.Replace(m.addr, "127.0.0.1", ip, 1)
		o.sh(fmt.Sprintf("certrotor hosts key --host-key %s | certrotor hosts add %s -", m.path("host.key"), m.name))
		boot(m)
		machines = append(machines, m)
	}
	o.sh("certrotor fleet status --wait 2m")
	off, machines := machines[0], machines[1:]
	off.Kill()
	rig.Kubectl("label", "node", off.name, "away=true")

	logged, calls := make([]int, len(machines)), make([]int, len(machines))
	var stops []func()
	for i, m := range machines {
		logged[i] = len(m.Log())
		stops = append(stops, testrun.Start(t, func(ctx context.Context) error {
			for ; wallclock.Sleep(ctx, 100*time.Millisecond); calls[i]++ {
				peer := machines[(i+1+calls[i]%(len(machines)-1))%len(machines)]
				if err := errors.Join(m.get("https://"+peer.addr+"/healthz"), m.get(rig.URL+"/api/v1/nodes/"+m.name)); err != nil {
					return fmt.Errorf("%s: %w", m.name, err)
				}
			}
			return nil
		}))
	}
	o.sh(rolloverScript("sh"))
	next := testfiles.Read(o.dir + "/new-ca.crt")
	for _, m := range machines {
		controlplane.Await(t, "the old CA to go", func() bool { return m.trustsOnly(next) })
	}
	time.Sleep(2 * time.Second)
	var total int
	for i, m := range machines {
		stops[i]()
		total += calls[i]
		if log := m.Log()[logged[i]:]; calls[i] == 0 || strings.Contains(log, "WARN") || strings.Contains(log, "ERROR") {
			t.Errorf("%s made %d calls, and logged:\n%s", m.name, calls[i], log)
		}
	}
	t.Logf("%d handshakes between nodes, and as many API calls", total)

	if off.get(rig.URL+"/api/v1/nodes/"+off.name) == nil {
		t.Error("the old CA's client certificate still works")
	}
	boot(off)
	o.sh("certrotor fleet status --trusts new-ca.crt --issued-by new-ca.crt --wait 2m")
	controlplane.Await(t, "the host that was off to drop the old CA", func() bool { return off.trustsOnly(next) })
	check(t, machines[0].get("https://"+off.addr+"/healthz"))
	off.wantKubectl()
	for _, m := range append(machines, off) {
		if client, serving := len(m.requests(clientSigner)), len(m.requests(servingSigner)); client != 2 || serving != 2 {
			t.Errorf("%s made %d client and %d serving requests, want one of each for each CA", m.name, client, serving)
		}
	}

	rig.Kubectl("label", "node", off.name, "away-")
	o.sh(rolloverScript("bash"))
	controlplane.Await(t, "the way back", func() bool { return off.trustsOnly(rig.CA.Cert) })
	check(t, errors.Join(off.get("https://"+machines[0].addr+"/healthz"), off.get(rig.URL+"/api/v1/nodes/"+off.name)))
}

func (m *machine) trustsOnly(ca []byte) bool {
	bundle := testfiles.Read(m.path(node.CAFile))
	return bytes.Count(bundle, []byte("BEGIN")) == 1 && bytes.HasSuffix(bundle, ca)
}

// get calls url on a new connection, with the client certificate and the CAs that the machine's files have now.
func (m *machine) get(url string) error {
	data, roots := testfiles.Read(m.path("kubelet-client-current.pem")), x509.NewCertPool()
	roots.AppendCertsFromPEM(testfiles.Read(m.path(node.CAFile)))
	pair, err := tls.X509KeyPair(data, data)
	if err != nil {
		return err
	}
	client := http.Client{Timeout: controlplane.Patience, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}},
	}}
	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", url, response.Status)
	}
	return nil
}
