//go:build e2e && linux

package node

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	clientFile  = "/var/lib/kubelet/pki/kubelet-client-current.pem"
	servingFile = "/var/lib/kubelet/pki/kubelet-server-current.pem"
	// The API server dials the Node's IP for this, and verifies the certificate.
	logs = "kubectl --namespace certrotor-system logs deployment/certrotor-approver"
)

// TestKubelet takes one node through docs/install.md and docs/kubelet.md. Each step builds on those before.
func TestKubelet(t *testing.T) {
	isolate(t)
	c := startCluster(t)
	c.Kubectl("apply", "--kustomize", "../../deploy/bootstrap")
	h := boot(t, c.Bin)
	h.join(c)
	h.upload(deb, "/tmp/certrotor.deb")
	h.run("dpkg --install /tmp/certrotor.deb")
	h.unpackArchive()

	for _, step := range []struct {
		name string
		run  func(host, *cluster)
	}{
		{"status shows the waiting request", statusShowsTheWaitingRequest},
		{"the chart's approver approves the kubelet", theChartApproves},
		{"the chart's options run", theChartsOptionsRun},
		{"a pod keeps its certificate in a Secret", aPodKeepsASecret},
		{"two writers are named", twoWritersAreNamed},
		{"the agent keeps the client certificate", theAgentKeepsTheClientCertificate},
		{"the agent keeps the serving certificate", theAgentKeepsTheServingCertificate},
		{"a host key brings the node back", aHostKeyBringsTheNodeBack},
		{"the kubelet takes over again", theKubeletTakesOverAgain},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(h.in(t), c) }) {
			t.Log(h.try("kubectl get node,csr,pod --all-namespaces --output wide; kubectl events --all-namespaces | tail; tail -n 5 /var/log/pods/*/*/*"))
			return
		}
	}
}

func statusShowsTheWaitingRequest(h host, _ *cluster) {
	request := h.await(`kubectl get csr --field-selector spec.signerName=kubernetes.io/kubelet-serving --output jsonpath='{.items[0].metadata.name}'`)
	// Without the administrator's kubeconfig, status asks as the kubelet.
	out, err := h.try("unset KUBECONFIG; " + manual("kubelet", "Let the kubelet rotate"))
	if err == nil || !strings.Contains(out, "kubelet-server") || !strings.Contains(out, request) {
		h.t.Errorf("status ended with %v, and does not show the request %s:\n%s", err, request, out)
	}
}

func twoWritersAreNamed(h host, _ *cluster) {
	h.run(`install -D /usr/share/certrotor/kubelet.conf /etc/systemd/system/certrotor.service.d/kubelet.conf
		echo '{cert-dir: /var/lib/kubelet/pki, kubeconfig: /etc/kubernetes/kubelet.conf}' >/etc/certrotor/config.yaml
		systemctl daemon-reload; systemctl start certrotor`)
	kubelet := "the kubelet (process " + h.mainPID("kubelet") + ") also rotates "
	h.expect("journalctl --unit certrotor", kubelet+clientFile)
	h.expect("journalctl --unit certrotor", kubelet+servingFile)
	h.expect("certrotor status /var/lib/kubelet/pki", "rotateCertificates")
	h.run("systemctl stop certrotor")
}

func theAgentKeepsTheClientCertificate(h host, c *cluster) {
	h.withoutRequests(func() {
		h.run(manual("kubelet", "Take over the client certificate"))
		h.awaitReadyAgent()
	})
	h.await(logs)
	kubelet, before := h.mainPID("kubelet"), h.leaf(clientFile)
	h.run("certrotor renew /var/lib/kubelet/pki")
	// By itself the kubelet would reconnect within five minutes.
	c.dropConnections()
	h.awaitKubeletWithANewClientCertificate(c, before)
	if h.mainPID("kubelet") != kubelet {
		h.t.Error("the kubelet restarted")
	}
}

func theAgentKeepsTheServingCertificate(h host, _ *cluster) {
	const containers = "ctr --namespace k8s.io tasks list | sort"
	running := h.run(containers)
	h.withoutRequests(func() {
		h.run(manual("kubelet", "Take over the serving certificate"))
		h.expect("certrotor status /var/lib/kubelet/pki", "kubelet-server")
		h.await("[[ -f /var/lib/kubelet/pki/.kubelet-server-delivered ]]")
		h.awaitServing(firstIP)
	})
	before := h.leaf(servingFile)
	h.run("certrotor renew " + servingFile)
	if h.leaf(servingFile).Equal(before) {
		h.t.Fatal("there is no new certificate")
	}
	h.awaitServing(firstIP)
	h.moveTo(secondIP)
	h.awaitServing(secondIP)
	if now := h.run(containers); now != running {
		h.t.Errorf("the kubelet's restarts changed its containers from\n%s\nto\n%s", running, now)
	}
}

func aHostKeyBringsTheNodeBack(h host, c *cluster) {
	h.upgradeChart("hostKeys.enabled=true")
	h.run("cd; " + manual("kubelet", "Add a host key"))
	h.awaitReadyAgent()

	h.run("systemctl stop certrotor kubelet; rm /var/lib/kubelet/pki/kubelet-client-*")
	expired := c.CA.Leaf(testpki.Valid(-48*time.Hour, -24*time.Hour), func(leaf *x509.Certificate) {
		leaf.Subject.CommonName, leaf.Subject.Organization = "system:node:node-1", []string{"system:nodes"}
	})
	h.write("/var/lib/kubelet/pki/kubelet-client-2000-01-01-00-00-00.pem", expired.Cert, expired.Key)
	h.run("ln -s /var/lib/kubelet/pki/kubelet-client-2000-01-01-00-00-00.pem " + clientFile + "; systemctl start kubelet")
	h.expect("journalctl --unit kubelet", "client certificate in /etc/kubernetes/kubelet.conf is expired")
	before := h.leaf(clientFile)
	h.run("systemctl start certrotor")
	h.awaitReadyAgent()
	h.awaitKubeletWithANewClientCertificate(c, before)
	h.awaitServing(secondIP)
}

func theKubeletTakesOverAgain(h host, _ *cluster) {
	h.withoutRequests(func() {
		h.run(manual("kubelet", "Go back"))
		h.awaitServing(secondIP)
	})
	h.moveTo(firstIP)
	h.awaitServing(firstIP)
	h.run("certrotor status /var/lib/kubelet/pki")
}

func (h host) leaf(path string) *x509.Certificate {
	block, _ := pem.Decode([]byte(h.run("openssl x509 -in " + path)))
	return testpki.Must(x509.ParseCertificate(block.Bytes))
}

func (h host) withoutRequests(do func()) {
	h.t.Helper()
	const requests = "kubectl get csr --output name"
	before := h.run(requests)
	do()
	if after := h.run(requests); after != before {
		h.t.Errorf("the requests were\n%s\nand now are\n%s", before, after)
	}
}

func (h host) moveTo(ip string) {
	h.write("/etc/default/kubelet", []byte("NODE_IP="+ip+"\n"))
	h.run("systemctl restart kubelet")
	h.expect("kubectl get node node-1 --output jsonpath='{.status.addresses}'", ip)
}

// awaitServing waits until the kubelet serves the current certificate to a client that dials ip, and the API server accepts it.
func (h host) awaitServing(ip string) {
	h.t.Helper()
	h.await(fmt.Sprintf(`served=$(openssl s_client -connect %s:10250 -verify_ip %[1]s -verify_return_error -CAfile /etc/kubernetes/pki/ca.crt </dev/null | openssl x509)
		[[ $served == "$(openssl x509 -in %s)" ]]`, ip, servingFile))
	h.await(logs)
}

// awaitKubeletWithANewClientCertificate goes by the API server's audit log.
func (h host) awaitKubeletWithANewClientCertificate(c *cluster, old *x509.Certificate) {
	h.t.Helper()
	current := h.leaf(clientFile)
	if current.Equal(old) {
		h.t.Fatal("there is no new certificate")
	}
	credential := fmt.Appendf(nil, "X509SHA256=%x", sha256.Sum256(current.Raw))
	controlplane.Await(h.t, "a call by the kubelet with the new certificate", func() bool {
		for line := range bytes.Lines(testfiles.Read(c.Dir + "/audit.log")) {
			if bytes.Contains(line, credential) && bytes.Contains(line, []byte(`"userAgent":"kubelet/`)) {
				return true
			}
		}
		return false
	})
}
