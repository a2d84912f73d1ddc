//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// BenchmarkRollover times docs/rollover.md, until the last node has dropped the old CA.
// Each node has its own folder, identity and connections, but 500 share a process.
// A bundle reaches 100 nodes a second, and 25 a second get an order. 6,000 need more than two cores.
func BenchmarkRollover(b *testing.B) {
	for _, size := range []int{600, 6000} {
		b.Run(fmt.Sprint("nodes=", size), func(b *testing.B) { benchmarkRollover(b, size) })
	}
}

func benchmarkRollover(b *testing.B, size int) {
	f, program, root := newFleet(b, controlplane.Options{}), build(b.TempDir(), "./testdata/nodes"), b.TempDir()
	o := newOperator(b, f.Cluster)
	f.approveServing(b)
	dirs := make([]string, size)
	var provisioning errgroup.Group
	provisioning.SetLimit(16)
	for i := range dirs {
		dirs[i] = filepath.Join(root, fmt.Sprintf("worker-%05d", i))
		provisioning.Go(func() error { return f.provision(b.Context(), dirs[i]) })
	}
	check(b, provisioning.Wait())
	for group := range slices.Chunk(dirs, 500) {
		cmd := exec.Command(program, append([]string{"-spread", fmt.Sprint(size/100, "s")}, group...)...)
		cmd.Env = append(os.Environ(), "GOMAXPROCS=1", "GOGC=300") // The control plane needs the cores.
		controlplane.StartProcess(b, cmd)
		for _, dir := range group {
			controlplane.Await(b, "a report", func() bool {
				node, err := f.Admin.CoreV1().Nodes().Get(b.Context(), filepath.Base(dir), metav1.GetOptions{ResourceVersion: "0"})
				return err == nil && len(node.Annotations) > 0
			})
		}
	}
	o.sh("certrotor fleet status --wait 10m")
	before := f.CallsByUser()
	seconds := milliseconds(func() {
		o.sh("export CERTROTOR_RATE=25\n" + rolloverScript("sh"))
		for o.sh("certrotor fleet status --trusts old-ca.crt | grep -c '^worker.*does not trust' || true") != fmt.Sprintln(size) {
			time.Sleep(5 * time.Second)
		}
	}) / 1000
	perNode := map[string]float64{}
	for user, calls := range f.CallsByUser() {
		for _, call := range calls[len(before[user]):] {
			if strings.HasPrefix(user, "system:node:") {
				perNode["requests"] += 1 / float64(size)
				perNode[strings.ReplaceAll(call, " ", "-")] += 1 / float64(size)
			} else if call == "patch nodes" {
				perNode["orders"] += 1 / float64(size)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(seconds, "s")
	for call, count := range perNode {
		b.ReportMetric(count, call+"/node")
	}
}

// provision makes a Node, and the folder of an agent that has both certificates.
func (f fleet) provision(ctx context.Context, dir string) error {
	name := filepath.Base(dir)
	_, err := f.Admin.CoreV1().Nodes().Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: name}}},
	}, metav1.CreateOptions{})
	if err := cmp.Or(err, os.Mkdir(dir, 0o700)); err != nil {
		return err
	}
	for file, hosts := range map[string][]string{"kubelet-client-current.pem": nil, "kubelet-server-current.pem": {name}} {
		pair := f.CA.Leaf(func(c *x509.Certificate) {
			c.Subject, c.DNSNames, c.IPAddresses = pkix.Name{CommonName: "system:node:" + name, Organization: []string{"system:nodes"}}, hosts, nil
		})
		testfiles.Write(filepath.Join(dir, file), pair.Cert, pair.Key)
	}
	user := &clientcmdapi.AuthInfo{ClientCertificate: "kubelet-client-current.pem", ClientKey: "kubelet-client-current.pem"}
	testfiles.Write(filepath.Join(dir, "kubeconfig"), testpki.Must(kubeconfig.Encode(&clientcmdapi.Cluster{Server: f.URL, CertificateAuthorityData: f.CA.Cert}, user)))
	return nil
}

// BenchmarkStatus lets "fleet status" and kubectl take turns on 6,000 Nodes of real size, each with a real agent's report.
func BenchmarkStatus(b *testing.B) {
	const size, annotation = 6000, "certrotor.io/report"
	f := newFleet(b, controlplane.Options{})
	f.approveServing(b)
	m := f.newMachine(b, "localhost")
	check(b, m.command("--report", "--once").Run())
	report := testpki.Must(f.Admin.CoreV1().Nodes().Get(b.Context(), m.name, metav1.GetOptions{})).Annotations[annotation]
	(&approverRig{t: b}).forEachNode(size-1, func(node *corev1.Node) error {
		node.Annotations[annotation] = report
		node.Status.Conditions[0].Status = corev1.ConditionTrue // Ready
		_, err := f.Admin.CoreV1().Nodes().Create(b.Context(), node, metav1.CreateOptions{})
		return err
	})
	commands := [2][]string{{binary, "fleet", "status"}, {filepath.Join(f.Bin, "kubectl"), "get", "nodes", "-o", "json", "--cache-dir", b.TempDir()}}
	var times, memory [2][]float64
	for i := range 2 * 3 {
		// GNU time, since the peak of our own child would start from this process's.
		cmd := exec.Command("time", slices.Concat([]string{"-f", "%M", "-o", m.path("peak")}, commands[i%2], []string{"--kubeconfig", f.AdminKubeconfig})...)
		times[i%2] = append(times[i%2], milliseconds(func() { check(b, cmd.Run()) }))
		memory[i%2] = append(memory[i%2], testpki.Must(strconv.ParseFloat(strings.TrimSpace(string(testfiles.Read(m.path("peak")))), 64))/1024)
	}
	b.ReportMetric(0, "ns/op")
	for unit, samples := range map[string][2][]float64{"ms": times, "MiB": memory} {
		b.ReportMetric(median(samples[0]), "certrotor-"+unit)
		b.ReportMetric(median(samples[1]), "kubectl-"+unit)
		b.ReportMetric(median(samples[0])/median(samples[1]), "ratio-"+unit)
	}
}
