package manager_test

import (
	"cmp"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// usage is what the process holds, the fake API server included.
type usage struct {
	heapKiB, goroutines, openFiles, filesOnDisk int
}

func measure(dir string) usage {
	time.Sleep(100 * time.Millisecond) // The server ends its side of the last watch.
	runtime.GC()
	runtime.GC() // The first only moves pooled buffers to the pools' reserve.
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	open, _ := os.ReadDir("/dev/fd") // Windows has no such list.
	return usage{int(memory.HeapAlloc >> 10), runtime.NumGoroutine(), len(open), len(testpki.Must(os.ReadDir(dir)))}
}

// TestSoak rotates in real time, over HTTPS on loopback, into real files.
// SOAK_ROTATIONS says how often.
func TestSoak(t *testing.T) {
	rotations := testpki.Must(strconv.Atoi(cmp.Or(os.Getenv("SOAK_ROTATIONS"), "300")))
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	server := cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
	t.Cleanup(server.Close)
	conn := testpki.Must(kube.Connect(testpki.Must(clientcmd.RESTConfigFromKubeConfig(server.BootstrapKubeconfig()))))
	dir := t.TempDir()
	files := testpki.Must(store.Open(store.Config{Dir: dir, Prefix: "server"}))
	t.Cleanup(func() { _ = files.Close() })
	m := testpki.Must(manager.New(manager.Config{
		Spec: serving(), Template: new(hosts("a.test")), Store: files,
		Client: kube.CSRs().On(conn, ""), Logger: slog.New(slog.DiscardHandler),
	}))
	testrun.Start(t, m.Run)
	testpki.Must(m.Wait(t.Context()))

	rotate := func(times int) usage {
		for range times {
			changed := m.Changed()
			m.Renew()
			select {
			case <-changed:
			case <-time.After(time.Minute):
				t.Fatalf("stuck: %s", m.Status())
			}
			for _, request := range cluster.Requests() {
				_ = cluster.Delete(request.Name)
			}
		}
		testrun.Await(t, "the last write", func() bool { return m.Status().State == manager.Idle })
		cluster.ExpireWatches() // The fake forgets its history, which is not the Manager's memory.
		return measure(dir)
	}
	before := rotate(50)
	after := rotate(rotations)
	t.Logf("before: %+v", before)
	t.Logf("after %d more rotations: %+v", rotations, after)
	// A certificate alone takes 2 KiB.
	if after.heapKiB > before.heapKiB+256 || after.goroutines > before.goroutines || after.openFiles > before.openFiles || after.filesOnDisk > before.filesOnDisk {
		t.Error("it grows")
	}
	if got := m.Status(); got.Rotations[manager.Forced] != 50+rotations || len(got.Failures) > 0 {
		t.Errorf("rotations %v, failures %v", got.Rotations, got.Failures)
	}
}
