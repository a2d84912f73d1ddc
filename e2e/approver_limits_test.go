//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// wantSmall allows half of the Deployment's limit.
func (r *approverRig) wantSmall(replica approverReplica) {
	r.t.Helper()
	peak, limit := replica.MemoryMiB("VmHWM"), r.pod.Containers[0].Resources.Limits.Memory().Value()>>20
	r.t.Logf("the peak is %.0f MiB", peak)
	if peak > float64(limit/2) {
		r.t.Errorf("the approver took %.0f MiB of %d", peak, limit)
	}
}

func (r *approverRig) testLargeRequests() {
	const count = 250
	requests := r.Admin.CertificatesV1().CertificateSigningRequests()
	large := clientRequest("large")
	large.ObjectMeta, large.Spec.SignerName = metav1.ObjectMeta{GenerateName: "large-"}, certv1.KubeletServingSignerName
	large.Spec.Request = append(large.Spec.Request, bytes.Repeat([]byte("x"), 600_000)...)
	for range count {
		testpki.Must(requests.Create(r.t.Context(), large, metav1.CreateOptions{}))
	}
	r.SetAddresses("small", "small")
	// The second start finds them denied.
	for range 2 {
		replica := r.launchReady()
		r.wantIssued(r.ask("small", "small"))
		for left := count - 50; left >= 0; left -= 50 {
			controlplane.Await(r.t, "denials", func() bool { return replica.metric("certrotor_approver_pending_requests") <= float64(left) })
		}
		r.wantSmall(replica)
		replica.Kill()
	}
}

func (r *approverRig) testStalledClients() {
	replica := r.launchReady()
	check(r.t, exec.Command("prlimit", "--nofile=1024:1024", "--pid", fmt.Sprint(replica.Process.Process.Pid)).Run())
	for i := range 1400 {
		conn := testpki.Must(net.Dial("tcp", replica.addr))
		defer func() { _ = conn.Close() }()
		text := "POST /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"
		if i < 300 {
			text = "GET /metrics HTTP/1.1\r\nA: " + strings.Repeat("x", 1e6)
		}
		_ = conn.SetWriteDeadline(time.Now().Add(10 * time.Millisecond))
		_, _ = conn.Write([]byte(text))
	}
	controlplane.Await(r.t, "a probe", func() bool { return replica.get("/readyz") == "ok\n" })
	if strings.Contains(replica.Log(), "too many open files") || replica.metric("process_open_fds") > 300 {
		r.t.Errorf("the approver has %v descriptors open:\n%s", replica.metric("process_open_fds"), replica.Log())
	}
	r.wantSmall(replica)
}

func (r *approverRig) testPause() {
	replica := r.launchReady()
	resume := r.PauseAPIServer()
	defer resume()
	controlplane.Await(r.t, "the approver to notice", func() bool { return strings.Contains(replica.get("/readyz"), "does not answer") })
	resume()
	r.SetAddresses("resumed", "resumed")
	r.wantIssued(r.ask("resumed", "resumed"))
}

// BenchmarkApproverFairness times one node's approval, alone and then beside
// a node that has 10,000 waiting requests and changes its addresses without pause.
func BenchmarkApproverFairness(b *testing.B) {
	r := newApproverRig(b)
	r.SetAddresses("modest", "modest")
	r.SetAddresses("flapping", "127.6.0.1")
	replica := r.launchReady()
	median := func() (ms float64) {
		var times []float64
		for range 21 {
			started := time.Now()
			r.wantVerdict(r.ask("modest", "modest"), "Approved NodeOwnsNames")
			times = append(times, 1000*time.Since(started).Seconds())
			time.Sleep(time.Second)
		}
		slices.Sort(times)
		return times[len(times)/2]
	}
	alone := median()
	r.forEachNode(10000, func(*corev1.Node) error {
		_, err := r.file(b.Context(), r.asNode("flapping"), "flapping", "127.6.0.1", "127.6.0.2")
		return err
	})
	testrun.Start(b, func(ctx context.Context) error {
		for i := 0; ctx.Err() == nil; i++ {
			patch := fmt.Appendf(nil, `{"status":{"addresses":[{"type":"InternalIP","address":"127.6.0.%d"}]}}`, 1+i%2)
			_, _ = r.Admin.CoreV1().Nodes().Patch(ctx, "flapping", types.MergePatchType, patch, metav1.PatchOptions{}, "status")
		}
		return nil
	})
	var beside float64
	for b.Loop() {
		beside = median()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(alone, "ms-alone")
	b.ReportMetric(beside, "ms-beside")
	b.ReportMetric(replica.MemoryMiB("VmHWM"), "peak-RSS-MiB")
}
