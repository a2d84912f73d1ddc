//go:build e2e

package e2e

import (
	"crypto/x509/pkix"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// compare reports certrotor's figure, client-go's and their ratio.
func compare(b *testing.B, unit string, figures [2]float64) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(figures[0], "certrotor-"+unit)
	b.ReportMetric(figures[1], "client-go-"+unit)
	b.ReportMetric(figures[0]/figures[1], "ratio-"+unit)
}

func median(samples []float64) float64 { return slices.Sorted(slices.Values(samples))[len(samples)/2] }

func milliseconds(work func()) float64 {
	start := time.Now()
	work()
	return time.Since(start).Seconds() * 1000
}

func (m *machine) generation() string {
	target, _ := os.Readlink(m.path("kubelet-server-current.pem"))
	return target
}

// awaitNext tries handshakes only once the link has moved on from before. Both agents write it
// before they serve, and polling with handshakes would take half a core from the control plane.
func (m *machine) awaitNext(before, host string) {
	for start := time.Now(); m.generation() == before || m.serves(host) == nil; time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > controlplane.Patience {
			m.t.Fatal("gave up waiting for a certificate for", host)
		}
	}
}

// BenchmarkAgent lets the two agents take turns on one control plane. Index 0 is certrotor throughout.
func BenchmarkAgent(b *testing.B) {
	f, programs := newFleet(b, controlplane.Options{}), [2]string{binary, build(b.TempDir(), "./testdata/peer")}
	f.approveServing(b)
	boot := func(b *testing.B, program string) (m *machine, took float64) {
		m = f.newMachine(b, "localhost")
		m.program = program
		return m, milliseconds(func() { m.boot().awaitNext("", "localhost") })
	}
	b.Run("size", func(b *testing.B) {
		size := func(i int) float64 { return float64(testpki.Must(os.Stat(programs[i])).Size()) / (1 << 20) }
		compare(b, "MiB", [2]float64{size(0), size(1)})
	})
	b.Run("boot", func(b *testing.B) {
		var times [2][]float64
		for i := range 2 * 21 {
			m, took := boot(b, programs[i%2])
			m.Kill()
			times[i%2] = append(times[i%2], took)
		}
		compare(b, "ms", [2]float64{median(times[0]), median(times[1])})
	})
	b.Run("change", func(b *testing.B) {
		const rounds = 9 // After ten changes in a row, certrotor would hold the next one back.
		var machines [2]*machine
		var times [2][]float64
		var floors, flushes, handshakes []float64
		var calls, memory [2]float64
		for i, program := range programs {
			machines[i], _ = boot(b, program)
		}
		floor := newFloor(b, f)
		time.Sleep(2 * time.Second)
		for i, m := range machines {
			calls[i] = -float64(len(f.Calls(m.user())))
		}
		started := time.Now()
		for round := range rounds {
			host := fmt.Sprintf("host-%d.test", round)
			floors = append(floors, floor(host))
			time.Sleep(100 * time.Millisecond)
			flushes = append(flushes, milliseconds(func() { check(b, disk.Writer{}.WriteFile(machines[0].path(host), []byte(host), 0o600)) }))
			handshakes = append(handshakes, milliseconds(func() { machines[0].awaitServing("localhost") }))
			for i, m := range machines {
				// client-go polls once a second, so the changes fall evenly over that second.
				time.Sleep(2*time.Second - time.Since(started)%time.Second + time.Duration(round)*time.Second/rounds)
				before := m.generation()
				times[i] = append(times[i], milliseconds(func() { m.SetAddresses(m.name, "localhost", host); m.awaitNext(before, host) }))
			}
		}
		for i, m := range machines {
			calls[i], memory[i] = (calls[i]+float64(len(f.Calls(m.user()))))/rounds, m.MemoryMiB("VmRSS")
		}
		compare(b, "ms", [2]float64{median(times[0]), median(times[1])})
		compare(b, "requests", calls)
		compare(b, "RSS-MiB", memory)
		b.ReportMetric(median(floors), "control-plane-ms")
		b.ReportMetric(median(times[0])/median(floors), "ratio-to-control-plane")
		b.ReportMetric(median(flushes), "flush-ms")
		b.ReportMetric(median(handshakes), "handshake-ms")
	})
}

// newFloor returns a function that times the control plane's part of an address change: the
// patch, its event, and one request from create to signature. There is no disk and no handshake.
func newFloor(b *testing.B, f fleet) func(host string) float64 {
	m := f.newMachine(b)
	m.boot().wantKubectl()
	m.Kill()
	config := testpki.Must(clientcmd.BuildConfigFromFlags("", m.path("kubeconfig")))
	config.ContentType = runtime.ContentTypeProtobuf
	api := kubernetes.NewForConfigOrDie(config)
	version := testpki.Must(api.CoreV1().Nodes().Get(b.Context(), m.name, metav1.GetOptions{})).ResourceVersion
	events := testpki.Must(api.CoreV1().Nodes().Watch(b.Context(), metav1.ListOptions{FieldSelector: listwatch.ByName(m.name), ResourceVersion: version}))
	return func(host string) float64 {
		request := testpki.Must(csr.New(testpki.NewKey(), csr.Spec{SignerName: servingSigner},
			csr.Template{Subject: pkix.Name{CommonName: m.user(), Organization: []string{"system:nodes"}}, DNSNames: []string{host}}))
		time.Sleep(time.Second)
		return milliseconds(func() {
			m.SetAddresses(m.name, host)
			<-events.ResultChan()
			testpki.Must(request.Obtain(b.Context(), api.CertificatesV1().CertificateSigningRequests(), nil))
		})
	}
}
