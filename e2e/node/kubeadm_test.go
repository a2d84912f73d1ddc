//go:build e2e && linux

package node

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	// planeFiles changes with any certificate, kubeconfig or manifest.
	planeFiles = "cat /etc/kubernetes/pki/*.{crt,key} /etc/kubernetes/{admin,scheduler,controller-manager}.conf /etc/kubernetes/manifests/* | sha256sum"
	caKey      = "openssl x509 -in /etc/kubernetes/pki/ca.crt -noout -pubkey"
	apiChain   = "openssl s_client -connect localhost:6443 -showcerts </dev/null 2>/dev/null | sed -n '/BEGIN/,/END/p'"
	// powerOff leaves a control-plane host with its files and its workloads. The kubelet makes the static pods again.
	powerOff = "systemctl stop certrotor kubelet; for name in etcd kube-apiserver kube-controller kube-scheduler; do kill -KILL $(pgrep -x $name) || ! pgrep -x $name; done"
)

// TestKubeadm takes a cluster through docs/kubeadm.md, under traffic. Each step builds on those before.
func TestKubeadm(t *testing.T) {
	c := newKubeadmCluster(t)
	c.join(t, "worker-1")
	for _, step := range []struct {
		name string
		run  func(c *kubeadmCluster, cp, worker host)
	}{
		{"the first look", theFirstLook},
		{"adopt", adoptBothHosts},
		{"a node that is left out returns by its host key", aLeftOutNodeReturns},
		{"a stolen key is replaced", aStolenKeyIsReplaced},
		{"a service gets a certificate", aServiceGetsACertificate},
		{"traffic starts", startTraffic},
		{"a failed renewal puts the files back", aFailedRenewalIsUndone},
		{"a new kubelet finds a changed manifest", aNewKubeletFindsAChangedManifest},
		{"an expired host recovers", anExpiredHostRecovers},
		{"a rollover goes back", aRolloverGoesBack},
		{"a rollover is killed at each step", aRolloverIsKilled},
		{"upgrade", theCrossOutlastsAnUpgrade},
		{"three hosts join", twoMoreHostsJoin},
		{"three hosts renew", threeHostsRenew},
		{"three hosts roll over", threeHostsRollOver},
		{"no request has failed", noRequestHasFailed},
		{"undo and reset", undoAndReset},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(c, c.hosts["cp-1"].in(t), c.hosts["worker-1"].in(t)) }) {
			t.Log(c.hosts["cp-1"].try("kubectl get node,csr,pod --all-namespaces --output wide; certrotor fleet status --probe; tail -n 20 /root/rollover.log"))
			t.Log(c.hosts["cp-1"].try("nft list table ip kube-proxy; tail -n 10 /var/log/pods/certrotor-system_*/*/*.log"))
			return
		}
	}
}

func (h host) contains(output string, wanted ...string) {
	h.t.Helper()
	for _, text := range wanted {
		if !strings.Contains(output, text) {
			h.t.Errorf("no %q in:\n%s", text, output)
		}
	}
}

func (h host) keeps(script string, work func()) {
	h.t.Helper()
	before := h.run(script)
	if work(); h.run(script) != before {
		h.t.Errorf("the output has changed of: %s", script)
	}
}

// works needs the scheduler, the controller manager, a kubelet, the path of kubectl logs, and a kube-proxy that follows the API.
func works(cp, worker host) {
	cp.t.Helper()
	name := fmt.Sprint("check-", time.Now().Unix())
	cp.run("kubectl create deployment " + name + " --image localhost/workload:1; kubectl expose deployment " + name + " --port 8080")
	cp.expect("kubectl logs deployment/"+name, "serving")
	worker.await("curl --silent --max-time 2 " + cp.run("kubectl get service "+name+" --output jsonpath={.spec.clusterIP}") + ":8080")
	cp.run("kubectl delete deployment,service " + name + "; certrotor fleet status --probe --wait 90s")
}

func theFirstLook(_ *kubeadmCluster, cp, worker host) {
	files := cp.run("certrotor status /etc/kubernetes /var/lib/kubelet/pki")
	cp.contains(files, "admin.conf", "etcd/peer.crt", "front-proxy-ca.crt", "kubelet.crt", "the kubelet", "nobody")
	nodes := cp.exits(2, "certrotor fleet status --probe")
	cp.contains(nodes, "self-signed", "apiserver", "front proxy", "would fail on 2 nodes")
	cp.t.Log("\n" + files + "\n" + nodes)
	cp.keeps(planeFiles, func() { cp.contains(cp.exits(2, "certrotor rollover --dry-run"), "worker-1: it is not adopted") })
	worker.keeps("find /etc /var/lib/kubelet/pki -type f | sort; pgrep -x kubelet", func() { worker.contains(worker.exits(1, "certrotor adopt"), "install the chart") })
}

func adoptBothHosts(c *kubeadmCluster, cp, worker host) {
	cp.unpackArchive()
	cp.upload(os.Getenv("HELM"), "/usr/bin/helm")
	cp.run("chmod +x /usr/bin/helm; cd /root/release\n" + strings.ReplaceAll(manual("install", "The chart"), "10.0.0.0/16", hostNetwork+"0/24"))
	c.measure(cp.t, func() {
		cp.t.Log(worker.long(manual("kubeadm", "Adopt each host")))
		cp.long("certrotor adopt")
	})
	worker.keeps("pgrep -x kubelet", func() { worker.long("certrotor adopt") })
	cp.contains(cp.long("certrotor fleet status --probe --wait 90s"), "2 healthy", "it is safe to set")
	if files := cp.run("certrotor status /etc/kubernetes"); strings.Count(files, "certrotor\n") < 11 {
		cp.t.Errorf("the agent does not renew all of kubeadm's certificates:\n%s", files)
	}
	cp.run(`sed -i '/- kube-apiserver$/a\    - --kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt' /etc/kubernetes/manifests/kube-apiserver.yaml`)
	cp.await("pgrep -f '^kube-apiserver --kubelet-certificate-authority' && kubectl get --raw /readyz")
}

func aLeftOutNodeReturns(_ *kubeadmCluster, cp, worker host) {
	cp.long("cd /root/release\n" + manual("runbooks", "Turn host keys on"))
	cp.write("/root/worker-1.pub", []byte(worker.run("certrotor hosts key --host-key /etc/certrotor/host.key")))
	worker.write("/root/hosts.kubeconfig", []byte(cp.run("certrotor hosts add worker-1 /root/worker-1.pub >/dev/null; cat /root/release/hosts.kubeconfig")))
	worker.long("certrotor adopt --host-key /etc/certrotor/host.key --bootstrap-kubeconfig /root/hosts.kubeconfig; systemctl stop certrotor kubelet")
	cp.contains(cp.exits(2, "certrotor rollover --timeout 2s"), "worker-1: ", "nothing is changed")
	cp.contains(cp.long("kubectl label node worker-1 away=true; certrotor rollover --selector '!away'"), "the old one is retired", "were left out", "cross-signed")
	worker.run("systemctl start certrotor kubelet")
	worker.await("[[ $(cat /etc/kubernetes/pki/ca.crt) == '" + cp.run("cat /etc/kubernetes/pki/ca.crt") + "' ]]")
	cp.long("certrotor fleet status --probe --issued-by /etc/kubernetes/pki/ca.crt --wait 3m")
	works(cp, worker)
}

// aStolenKeyIsReplaced also stops kube-proxy during the API server's last restart, as one long back-off would.
func aStolenKeyIsReplaced(c *kubeadmCluster, cp, worker host) {
	old := cp.run(caKey)
	c.measure(cp.t, func() {
		cp.contains(cp.long(startRollover("--compromised --restart-pods", 7)+`
			while kubectl get --raw /readyz; do kill -0 $!; sleep 0.5; done &>/dev/null
			sleep 3; proxy=$(pgrep -x kube-proxy); kill -STOP $proxy
			until kubectl get --raw /readyz; do kill -0 $!; sleep 1; done &>/dev/null
			sleep 55; kill -CONT $proxy || echo kube-proxy was evicted before it could reconnect
			code=0; wait $! || code=$?; cat /root/rollover.log; exit $code`), "the old one is retired", "sa.key, and so every")
	})
	if cp.run(caKey) == old || cp.run(apiChain+" | grep -c BEGIN") != "1" {
		cp.t.Error("the stolen CA is still there, or has signed the new one")
	}
	for _, h := range []host{cp, worker} {
		h.await("curl --silent --max-time 2 --cacert /etc/kubernetes/pki/ca.crt https://" + serviceIP + "/livez")
	}
	works(cp, worker)
}

func aServiceGetsACertificate(_ *kubeadmCluster, cp, worker host) {
	cp.long("cd /root/release\n" + manual("signer", "Start the signer"))
	worker.run("id postgres || useradd --system postgres\n" + manual("signer", "Ask for a certificate"))
	worker.await(`cd /var/lib/certrotor/db; [[ $(stat --dereference --format '%U %a' tls.key) == 'postgres 600' ]] &&
		openssl verify -CAfile ca.crt -verify_hostname worker-1.db.example.com tls.crt && certrotor status`)
}

func startTraffic(_ *kubeadmCluster, cp, worker host) {
	cp.upload("testdata/shop.yaml", "/root/shop.yaml")
	cp.await("kubectl apply --filename /root/shop.yaml && kubectl wait --for condition=Ready pod --all && kubectl rollout status deployment shop")
	worker.await("curl --silent --max-time 2 10.96.0.80:8080")
	cp.run(`kubectl run traffic --image localhost/workload:1 --overrides '{"spec": {"automountServiceAccountToken": false}}' -- \
		http://10.96.0.80:8080 http://$(kubectl get pod direct --output jsonpath={.status.podIP}):8080`)
	cp.expect("kubectl logs traffic --tail 1", "ok")
}

func noRequestHasFailed(_ *kubeadmCluster, cp, _ host) {
	results := cp.run("kubectl logs traffic") + "\n"
	good, failures := strings.Count(results, "ok\n"), strings.ReplaceAll(results, "ok\n", "")
	_, _ = fmt.Fprintf(os.Stdout, "%d requests between pods succeeded, and %d failed.\n", good, strings.Count(failures, "\n"))
	if restarts := cp.run("kubectl get pod traffic --output jsonpath={..restartCount}"); failures != "" || good < 1000 || restarts != "0" {
		cp.t.Errorf("the client restarted %s times, and its failures are:\n%.2000s", restarts, failures)
	}
}

func aFailedRenewalIsUndone(_ *kubeadmCluster, cp, _ host) {
	cp.write("/root/failing/kubeadm", []byte("#!/bin/sh\n[ $3 != scheduler.conf ] || { echo the disk is full; exit 1; }\nexec /opt/kubernetes/bin/kubeadm \"$@\"\n"))
	cp.keeps(planeFiles, func() {
		cp.contains(cp.exits(1, "chmod +x /root/failing/kubeadm; PATH=/root/failing:$PATH certrotor renew /etc/kubernetes"), "the disk is full", "the old files are back")
	})
}

// aNewKubeletFindsAChangedManifest stops the kubelet in the moment when it has made the new mirror pod, and the old API server still runs.
func aNewKubeletFindsAChangedManifest(_ *kubeadmCluster, cp, worker host) {
	cp.t.Log(cp.long(`old=$(pgrep -x kube-apiserver); mirror() { kubectl --namespace kube-system get pod kube-apiserver-cp-1 --output jsonpath={.metadata.uid}; }
		before=$(mirror); systemctl stop kubelet; : >/root/renew.log; certrotor renew /etc/kubernetes >/root/renew.log 2>&1 &
		until grep -q pod=kube-apiserver /root/renew.log; do kill -0 $!; sleep 0.1; done
		systemctl start kubelet; kubelet=$(systemctl show --property MainPID --value kubelet)
		while kill -0 $old && [[ $(mirror || echo $before) == $before ]]; do :; done
		kill -STOP $kubelet; sleep 5
		if kill -0 $old; then echo the old API server runs beside the new mirror pod; early=$(grep pod=kube-controller-manager /root/renew.log || true); fi
		kill -CONT $kubelet; code=0; wait $! || code=$?; cat /root/renew.log; [[ $code == 0 && -z ${early-} ]]`))
	works(cp, worker)
}

// anExpiredHostRecovers stands in for a year without power: every leaf is signed anew with an end in the past, and everything starts cold.
func anExpiredHostRecovers(c *kubeadmCluster, cp, worker host) {
	cp.run(`systemctl stop certrotor kubelet; cd /etc/kubernetes
		expire() {
			openssl x509 -in $1 -x509toreq -key pki/$2.key -copy_extensions copy |
				openssl x509 -req -force_pubkey <(openssl x509 -in $1 -noout -pubkey) -CA pki/$2.crt -CAkey pki/$2.key -copy_extensions copy -days -1
		}
		for pair in etcd/{server,peer,healthcheck-client}:etcd/ca apiserver-etcd-client:etcd/ca front-proxy-client:front-proxy-ca apiserver{,-kubelet-client}:ca; do
			expire pki/${pair%:*}.crt ${pair#*:} >/tmp/leaf; cp /tmp/leaf pki/${pair%:*}.crt
		done
		for file in {admin,super-admin,scheduler,controller-manager}.conf; do
			awk '/client-certificate-data/ {print $2}' $file | base64 --decode >/tmp/leaf
			sed -i "s|client-certificate-data:.*|client-certificate-data: $(expire /tmp/leaf ca | base64 --wrap 0)|" $file
		done
		{ expire ` + clientFile + ` ca; openssl pkey -in ` + clientFile + `; } >/tmp/leaf; rm /var/lib/kubelet/pki/kubelet-client-*; install -m 600 /tmp/leaf ` + clientFile + `
		` + powerOff)
	cp.contains(cp.exits(3, "certrotor status /etc/kubernetes"), "it has expired")
	c.measure(cp.t, func() {
		cp.long("systemctl start kubelet certrotor; until certrotor status --offline /etc/kubernetes && [[ ! -e /etc/kubernetes/pki/.certrotor/renewal.json ]]; do ((SECONDS < 300)); sleep 2; done")
	})
	works(cp, worker)
}

// startRollover is a script that returns once a rollover in the background has begun a step.
func startRollover(flags string, step int) string {
	return fmt.Sprintf(`: >/root/rollover.log; certrotor rollover %s >/root/rollover.log 2>&1 &
		until grep -q '^\[%d/8\]' /root/rollover.log; do kill -0 $! || { cat /root/rollover.log; exit 1; }; sleep 0.02; done`, flags, step)
}

// killAt runs a rollover, and kills it a moment after it has begun a step.
func (h host) killAt(step int, flags string) {
	h.t.Helper()
	h.long(startRollover(flags, step) + fmt.Sprintf("; sleep %.2f; kill -KILL $!", map[int]float64{1: 0.05, 4: 0.5, 6: 2, 7: 0.05}[step]))
}

func aRolloverGoesBack(_ *kubeadmCluster, cp, worker host) {
	cp.keeps(planeFiles, func() {
		cp.contains(cp.long("certrotor rollover --dry-run --restart-pods"), "would evict default/shop-", "default/bare")
	})
	cp.keeps("cat /etc/kubernetes/pki/ca.crt; openssl pkey -in /etc/kubernetes/pki/ca.key", func() {
		cp.killAt(6, "")
		cp.contains(cp.exits(1, "certrotor rollover --selector away=false"), "must pick every control-plane Node")
		cp.contains(cp.long("certrotor rollover --back"), "back on its old CA")
	})
	works(cp, worker)
}

func aRolloverIsKilled(c *kubeadmCluster, cp, worker host) {
	old := cp.run("cp /etc/kubernetes/admin.conf /root/old.conf; " + caKey)
	var out string
	c.measure(cp.t, func() {
		// The fifth step is one write, and over before it could be killed.
		for _, step := range []int{1, 2, 3, 4, 6, 7, 8} {
			if cp.killAt(step, "--restart-pods"); step == 4 {
				// The agent carries on, and changes the API server's manifest before the kubelet has reached the API.
				cp.run(powerOff + `; while pgrep -x kube-apiserver; do sleep 0.02; done
					systemctl start kubelet; until api=$(pgrep -x kube-apiserver); do sleep 0.02; done
					kill -STOP $api; systemctl start --no-block certrotor; sleep 5; kill -KILL $api || true`)
			}
		}
		cp.contains(cp.exits(1, "certrotor rollover --back"), "no way back")
		out = cp.long(manual("kubeadm", "Roll the CA over"))
	})
	cp.t.Log("\n" + out)
	cp.contains(out, "the old one is retired", "default/bare", "cross-signed", "admin.conf")
	if strings.Contains(out, "default/shop") || cp.run(caKey) == old || cp.run("grep -c BEGIN /etc/kubernetes/pki/ca.crt") != "1" {
		cp.t.Error("the old CA, or an old pod of the Deployment, is still there")
	}
	cp.contains(cp.exits(1, "kubectl --kubeconfig /root/old.conf get nodes"), "logged in")
	if objects := cp.run("kubectl get configmap,secret,lease --all-namespaces --output yaml"); strings.Contains(objects, "PRIVATE KEY") {
		cp.t.Error("an API object has a key")
	}
	works(cp, worker)
}

func theCrossOutlastsAnUpgrade(_ *kubeadmCluster, cp, worker host) {
	before := cp.run(apiChain)
	cp.long("kubeadm upgrade apply $(kubeadm version --output short | cut -d- -f1 | cut -d+ -f1) --yes --force --etcd-upgrade=false --patches /etc/kubeadm/patches --skip-phases preflight,addon")
	cp.await("[[ $(" + apiChain + " | grep -c BEGIN) == 2 ]]")
	if cp.run(apiChain) == before {
		cp.t.Error("the upgrade has not renewed the API server's certificate")
	}
	rolled := cp.run(caKey)
	cp.long("kubectl delete pod bare; certrotor rollover")
	if cp.run(caKey) != rolled || cp.run(apiChain+" | grep -c BEGIN") != "1" {
		cp.t.Error("the second run has not just dropped the cross-signed certificate")
	}
	works(cp, worker)
}

func twoMoreHostsJoin(c *kubeadmCluster, cp, _ host) {
	c.join(cp.t, "cp-2")
	c.join(cp.t, "cp-3")
	c.onEach(cp.t, "certrotor adopt", "cp-2", "cp-3")
	cp.long("certrotor fleet status --probe --wait 90s")
}

// onEach runs a script on several hosts at once.
func (c *kubeadmCluster) onEach(t *testing.T, script string, names ...string) {
	var running sync.WaitGroup
	for _, name := range names {
		running.Go(func() {
			if out, err := c.hosts[name].tryFor(20*time.Minute, script); err != nil {
				t.Errorf("%s: %s: %v\n%s", name, script, err, out)
			}
		})
	}
	if running.Wait(); t.Failed() {
		t.FailNow()
	}
}

func threeHostsRenew(c *kubeadmCluster, cp, _ host) {
	restarts, allAway := c.measure(cp.t, func() {
		c.onEach(cp.t, "before=$("+apiChain+"); "+manual("kubeadm", "Renew the control plane")+"[[ $("+apiChain+`) != "$before" ]]`, "cp-1", "cp-2", "cp-3")
	})
	for _, name := range []string{"cp-1", "cp-2", "cp-3"} {
		if restarts[name+" kube-apiserver"] != 1 || restarts[name+" etcd"] != 0 || allAway > 0 {
			cp.t.Errorf("%s has not restarted just what needs it, or the hosts have not taken turns", name)
		}
	}
}

func threeHostsRollOver(c *kubeadmCluster, cp, worker host) {
	cp.contains(cp.exits(1, "certrotor rollover"), "the same --new-ca")
	ca := testpki.NewCA("next", testpki.Valid(-time.Hour, 5*365*24*time.Hour))
	hosts := []string{"cp-1", "cp-2", "cp-3"}
	for _, name := range hosts {
		c.hosts[name].write("/root/new.crt", ca.Cert)
		c.hosts[name].write("/root/new.key", ca.Key)
	}
	const command = "certrotor rollover --new-ca /root/new.crt --new-key /root/new.key --restart-pods"
	if _, allAway := c.measure(cp.t, func() { c.onEach(cp.t, command, hosts...) }); allAway > 0 {
		cp.t.Error("the hosts have not taken turns")
	}
	for _, name := range hosts {
		h := c.hosts[name].in(cp.t)
		if string(testfiles.Read(fmt.Sprintf("/proc/%d/root/etc/kubernetes/pki/ca.crt", h.pid))) != string(ca.Cert) {
			h.t.Errorf("%s does not have just the new CA", name)
		}
		h.contains(h.run(command), "has this CA already")
	}
	works(cp, worker)
}

func undoAndReset(_ *kubeadmCluster, cp, worker host) {
	worker.long(manual("kubeadm", "Give a host back"))
	// A kubelet that rotates by itself replaces a certificate that is gone.
	worker.run("[[ $(systemctl is-active certrotor) == inactive ]]; rm /var/lib/kubelet/pki/kubelet-server-*; systemctl restart kubelet")
	cp.expect("kubectl logs traffic --tail 1", "ok")
	worker.long("certrotor adopt; kubeadm reset --force --ignore-preflight-errors all")
	worker.await("[[ $(systemctl is-active certrotor) == inactive ]]")
	worker.run("systemctl start certrotor; sleep 3; [[ ! -e /etc/kubernetes/kubelet.conf && -z $(find /var/lib/kubelet -name '*.pem') ]]")
}
