//go:build e2e

package e2e

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

// BenchmarkManyCertificates compares an agent that keeps 100 certificates with one that keeps a node's two.
func BenchmarkManyCertificates(b *testing.B) {
	const idle = 70 * time.Second // Longer than any of the agent's polls.
	f, counts := newFleet(b, controlplane.Options{}), [2]int{100, 2}
	f.approveServing(b)
	f.approve(b, certv1.KubeAPIServerClientSignerName)
	var machines [2]*machine
	for i, count := range counts {
		m, config := f.newMachine(b, "localhost"), []byte("certificates:\n")
		for n := range count - 2 {
			config = fmt.Appendf(config, "- {name: c%d, common-name: c%[1]d, signer: %s}\n", n, certv1.KubeAPIServerClientSignerName)
		}
		testfiles.Write(m.path("config.yaml"), config)
		machines[i] = m.boot("--config", m.path("config.yaml"))
		controlplane.Await(b, "every certificate", func() bool { return strings.Count(m.Log(), "the certificate is valid") == count })
	}
	calls := len(f.Calls(machines[0].user()))
	var memory [2][]float64
	for range idle / time.Second {
		time.Sleep(time.Second)
		for i, m := range machines {
			memory[i] = append(memory[i], m.MemoryMiB("VmRSS"))
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(memory[0]), "100-RSS-MiB")
	b.ReportMetric(median(memory[1]), "2-RSS-MiB")
	b.ReportMetric(median(memory[0])/median(memory[1]), "ratio")
	b.ReportMetric(float64(len(f.Calls(machines[0].user()))-calls), "idle-requests")
}

// BenchmarkRestart compares the CPU for each entry of a restart with 1,000 stored certificates, and with 100.
func BenchmarkRestart(b *testing.B) {
	f := newFleet(b, controlplane.Options{})
	f.approve(b, certv1.KubeAPIServerClientSignerName)
	perEntry := map[int]float64{}
	for _, count := range []int{100, 1000} {
		dir := b.TempDir()
		config := fmt.Appendf(nil, "cert-dir: %s\ncertificates:\n", dir)
		for n := range count {
			config = fmt.Appendf(config, "- {name: c%d, common-name: c%[1]d, signer: %s, kubeconfig: %s}\n", n, certv1.KubeAPIServerClientSignerName, f.AdminKubeconfig)
		}
		testfiles.Write(dir+"/config.yaml", config)
		for range 2 {
			cmd := exec.Command(binary, "agent", "--once", "--config", dir+"/config.yaml")
			check(b, cmd.Run())
			perEntry[count] = (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds() * 1000 / float64(count)
		}
	}
	b.ReportMetric(perEntry[1000], "CPU-ms/entry")
	b.ReportMetric(perEntry[1000]/perEntry[100], "ratio")
}
