//go:build e2e && linux

package node

import (
	"os"
	"strings"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// upgradeChart changes values, and waits until only the new pods run.
func (h host) upgradeChart(values string) {
	h.t.Helper()
	h.run("helm upgrade certrotor /root/release/deploy --namespace certrotor-system --reuse-values --set '" + values + "'")
	h.run("kubectl --namespace certrotor-system rollout status deployment --timeout 110s")
	h.await("[[ -z $(kubectl get pods --all-namespaces --output jsonpath='{..deletionTimestamp}') ]]")
}

func theChartApproves(h host, _ *cluster) {
	h.upload(os.Getenv("HELM"), "/usr/bin/helm")
	h.upload(imageArchive, "/tmp/image.tar")
	// With the name that the manual pushes it to, the image needs no pull.
	h.run(`chmod +x /usr/bin/helm; export CONTAINERD_NAMESPACE=k8s.io; ctr images import /tmp/image.tar
		ctr images tag $(ctr images list --quiet | grep ^localhost/certrotor:) registry.example.com/certrotor:1`)
	h.run("kubectl label node node-1 node-role.kubernetes.io/control-plane=")
	h.run("cd /root/release\n" + strings.ReplaceAll(manual("install", "The chart"), "10.0.0.0/16", "192.0.2.0/24"))
	h.awaitServing(firstIP)
	h.expect("kubectl get csr --output jsonpath='{..reason}'", "NodeOwnsNames")
	h.run("certrotor status /var/lib/kubelet/pki")
}

func theChartsOptionsRun(h host, c *cluster) {
	ca := testpki.NewCA("shop")
	h.write("/tmp/ca.crt", ca.Cert)
	h.run("kubectl create secret generic shop-ca --from-file /tmp/ca.crt")
	c.Kubectl("create", "--filename", "testdata/webhook.yaml")
	h.upgradeChart("approver.replicas=1,fleet.enabled=true,trust.replicas=1,trust.jobs.shop.from={secret:default/shop-ca/ca.crt},trust.jobs.shop.to={validatingwebhook:shop}")
	h.expect("kubectl get validatingwebhookconfiguration shop --output jsonpath='{..caBundle}' | base64 --decode", strings.TrimSpace(string(ca.Cert)))
	exporter := h.run("kubectl --namespace certrotor-system get pod --selector app.kubernetes.io/component=fleet --output jsonpath='{.items[0].status.podIP}'")
	h.expect("curl --silent http://"+exporter+":8080/metrics", "certrotor_fleet_")
	h.upgradeChart("fleet.enabled=false,trust.replicas=0")
}

func aPodKeepsASecret(h host, _ *cluster) {
	h.upload("testdata/pod.yaml", "/tmp/pod.yaml")
	const start, ready, stop = "kubectl apply --filename /tmp/pod.yaml", "kubectl wait --for condition=Ready --timeout 100s pod/shop", "kubectl delete pod shop"
	const requests = "kubectl get csr --field-selector spec.signerName=kubernetes.io/kube-apiserver-client --output name | grep ."
	h.run(start)
	request := h.await(requests)
	// The next pod finds the pending key in the Secret.
	h.run(stop + "; kubectl certificate approve " + request)
	h.withoutRequests(func() { h.run(start + ";" + ready + ";" + stop) })

	h.run(`kubectl get secret shop-tls --output go-template='{{range .data}}{{base64decode .}}{{"\n"}}{{end}}' >/tmp/shop.pem`)
	h.expect("kubectl --kubeconfig /etc/kubernetes/kubelet.conf --client-certificate /tmp/shop.pem --client-key /tmp/shop.pem auth whoami", "shop-client")
}
