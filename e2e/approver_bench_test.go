//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// BenchmarkApprover starts an approver in a cluster where every Node has a
// pending request, and runs it until the last is approved. Both times include
// its start. ms/verdict is mostly the control plane's; cpu-ms/verdict is the approver's own.
func BenchmarkApprover(b *testing.B) {
	for _, size := range []int{600, 6000} {
		b.Run(fmt.Sprint("nodes=", size), func(b *testing.B) { newApproverRig(b).benchmark(b, size) })
	}
}

func (r *approverRig) benchmark(b *testing.B, size int) {
	const limitMiB = 100
	r.forEachNode(size, func(node *corev1.Node) error {
		_, err := r.Admin.CoreV1().Nodes().Create(b.Context(), node, metav1.CreateOptions{})
		return err
	})
	var cpuSeconds, peakMiB float64
	for b.Loop() {
		b.StopTimer()
		r.forEachNode(size, func(node *corev1.Node) error {
			var names []string
			for _, entry := range node.Status.Addresses {
				names = append(names, entry.Address)
			}
			_, err := r.file(b.Context(), r.asNode(node.Name), node.Name, names...)
			return err
		})
		b.StartTimer()
		replica := r.launch("--allow-dns", `{node}(\.nodes\.test)?`)
		// The log is polled, since a scrape would count as the approver's work. Each step has its own patience.
		for step := 1; step <= size/600; step++ {
			controlplane.Await(b, "approvals", func() bool { return strings.Count(replica.Log(), `"msg":"approved"`) >= step*600 })
		}
		peakMiB = max(peakMiB, replica.MemoryMiB("VmHWM"))
		replica.Terminate()
		cpuSeconds += (replica.ProcessState.UserTime() + replica.ProcessState.SystemTime()).Seconds()
	}
	verdicts := float64(b.N * size)
	stored := testpki.Must(r.Admin.CoreV1().Nodes().Get(b.Context(), approverBenchNode(0).Name, metav1.GetOptions{}))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1000*b.Elapsed().Seconds()/verdicts, "ms/verdict")
	b.ReportMetric(1000*cpuSeconds/verdicts, "cpu-ms/verdict")
	b.ReportMetric(peakMiB, "peak-RSS-MiB")
	b.ReportMetric(float64(stored.Size())/1024, "KiB/node")
	if peakMiB >= limitMiB {
		b.Errorf("the approver took %.1f MiB, want less than %d", peakMiB, limitMiB)
	}
}

func (r *approverRig) forEachNode(size int, do func(*corev1.Node) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for i := range size {
		group.Go(func() error { return do(approverBenchNode(i)) })
	}
	check(r.t, group.Wait())
}

// approverBenchNode is a busy cloud node, with the 50 images that a kubelet reports at most by default.
func approverBenchNode(i int) *corev1.Node {
	name := fmt.Sprintf("worker-%05d", i)
	resources := corev1.ResourceList{
		"cpu": resource.MustParse("16"), "memory": resource.MustParse("64Gi"), "pods": resource.MustParse("110"),
		"ephemeral-storage": resource.MustParse("200Gi"), "hugepages-1Gi": {}, "hugepages-2Mi": {},
	}
	id := fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}, Annotations: map[string]string{}},
		Spec:       corev1.NodeSpec{ProviderID: "cloud:///zone-a/" + id[:20]},
		Status: corev1.NodeStatus{
			Capacity: resources, Allocatable: resources,
			Addresses: []corev1.NodeAddress{
				{Type: corev1.NodeHostName, Address: name},
				{Type: corev1.NodeInternalDNS, Address: name + ".nodes.test"},
				{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("127.10.%d.%d", i/250, 1+i%250)},
				{Type: corev1.NodeInternalIP, Address: fmt.Sprintf("fd00::1:%x", i)},
			},
			NodeInfo: corev1.NodeSystemInfo{MachineID: id[:32], SystemUUID: id[16:52], BootID: id[28:], OperatingSystem: "linux"},
		},
	}
	for n := range 20 {
		node.Labels[fmt.Sprint("topology.example.com/label-", n)] = id[:16]
		node.Annotations[fmt.Sprint("agent.example.com/note-", n/2)] = id
	}
	for _, kind := range []corev1.NodeConditionType{
		corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable,
	} {
		node.Status.Conditions = append(node.Status.Conditions, corev1.NodeCondition{
			Type: kind, Status: corev1.ConditionFalse, Reason: "Kubelet" + string(kind), Message: "the kubelet is posting its status",
			LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.Now(),
		})
	}
	for n := range 50 {
		image := fmt.Sprint("images.example.com/platform-team/service-", n)
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{Names: []string{image + "@sha256:" + id, image + ":v1.2.3"}, SizeBytes: 1 << 27})
	}
	return node
}
