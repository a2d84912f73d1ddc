//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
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

// The agents of BenchmarkAgent, in the order of their turns.
const (
	ourAgent = iota
	peerAgent
	ourAgentOnTmpfs
	agents
)

// BenchmarkAgent lets the agents take turns on one control plane.
func BenchmarkAgent(b *testing.B) {
	f, programs := newFleet(b, controlplane.Options{}), [agents]string{binary, build(b.TempDir(), "./testdata/peer"), binary}
	f.approveServing(b)
	boot := func(b *testing.B, agent int) (m *machine, took float64) {
		m = f.newMachine(b, "localhost")
		m.program = programs[agent]
		if agent == ourAgentOnTmpfs {
			m.moveToMemory()
		}
		return m, milliseconds(func() { m.boot().awaitNext("", "localhost") })
	}
	b.Run("size", func(b *testing.B) {
		size := func(agent int) float64 { return float64(testpki.Must(os.Stat(programs[agent])).Size()) / (1 << 20) }
		compare(b, "MiB", [2]float64{size(ourAgent), size(peerAgent)})
	})
	b.Run("boot", func(b *testing.B) {
		var times [agents][]float64
		running, _ := boot(b, ourAgent)
		steps := profile{}
		for range 21 {
			for agent := range agents {
				m, took := boot(b, agent)
				m.Kill()
				times[agent] = append(times[agent], took)
			}
			steps.timeStart(b, running)
		}
		peer := median(times[peerAgent])
		compare(b, "ms", [2]float64{median(times[ourAgent]), peer})
		b.ReportMetric(median(times[ourAgentOnTmpfs])/peer, "ratio-on-tmpfs")
		b.ReportMetric(steps.report(b)/peer, "ratio-of-steps")
	})
	b.Run("change", func(b *testing.B) {
		const rounds = 9 // After ten changes in a row, certrotor would hold the next one back.
		var machines [agents]*machine
		var times [agents][]float64
		var floors []float64
		for agent := range agents {
			machines[agent], _ = boot(b, agent)
		}
		ours, peer := machines[ourAgent], machines[peerAgent]
		both := func(measure func(*machine) float64) [2]float64 { return [2]float64{measure(ours), measure(peer)} }
		floor, steps := newChangeFloor(b, f), profile{}
		time.Sleep(2 * time.Second)
		earlierCalls := map[*machine]int{ours: len(f.Calls(ours.user())), peer: len(f.Calls(peer.user()))}
		started := time.Now()
		for round := range rounds {
			host := fmt.Sprintf("host-%d.test", round)
			floors = append(floors, floor(host))
			time.Sleep(100 * time.Millisecond)
			steps.time("flushed-write", func() { check(b, disk.Writer{}.WriteFile(ours.path(host), []byte(host), 0o600)) })
			steps.time("handshake", func() { ours.awaitServing("localhost") })
			for agent, m := range machines {
				// client-go polls once a second, so the changes fall evenly over that second.
				time.Sleep(2*time.Second - time.Since(started)%time.Second + time.Duration(round)*time.Second/rounds)
				before := m.generation()
				times[agent] = append(times[agent], milliseconds(func() { m.SetAddresses(m.name, "localhost", host); m.awaitNext(before, host) }))
			}
		}
		compare(b, "ms", [2]float64{median(times[ourAgent]), median(times[peerAgent])})
		compare(b, "requests", both(func(m *machine) float64 { return float64(len(f.Calls(m.user()))-earlierCalls[m]) / rounds }))
		compare(b, "RSS-MiB", both(func(m *machine) float64 { return m.MemoryMiB("VmRSS") }))
		compare(b, "private-MiB", both(func(m *machine) float64 { return m.MemoryMiB("RssAnon") }))
		b.ReportMetric(median(floors), "control-plane-ms")
		b.ReportMetric(median(times[ourAgent])/median(floors), "ratio-to-control-plane")
		b.ReportMetric(median(times[ourAgentOnTmpfs])/median(floors), "ratio-to-control-plane-on-tmpfs")
		steps.report(b)
	})
}
