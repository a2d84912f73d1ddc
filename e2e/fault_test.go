//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
)

func TestFaults(t *testing.T) {
	f := newFleet(t, controlplane.Options{})
	t.Run("kills while pending make one request", func(t *testing.T) {
		m := f.newMachine(t, "localhost")
		for range 5 {
			m.boot().awaitLog(`msg="waiting for approval" certificate=serving`)
		}
		requests := m.requests(servingSigner)
		if len(requests) != 1 || len(m.requests(clientSigner)) != 1 {
			t.Fatalf("%d serving and %d client requests", len(requests), len(m.requests(clientSigner)))
		}
		m.Kubectl("delete", "csr", requests[0].Name)
		controlplane.Await(t, "the deleted request", func() bool { return len(m.requests(servingSigner)) == 1 })
		m.Kubectl("certificate", "approve", requests[0].Name)
		m.awaitServing("localhost")
	})

	f.approveServing(t)
	t.Run("a kill at any moment of a bootstrap adds no request", func(t *testing.T) {
		for after, finished := time.Duration(0), false; !finished; after += time.Millisecond + after/20 {
			m := f.newMachine(t, "localhost").boot()
			time.Sleep(after)
			m.Kill()
			finished = m.generation() != ""
			m.boot().awaitServing("localhost")
			m.Kill()
			if client, serving := len(m.requests(clientSigner)), len(m.requests(servingSigner)); client != 1 || serving != 1 {
				t.Fatalf("%d client and %d serving requests after a kill at %v", client, serving, after)
			}
		}
	})
	t.Run("a cloned image", func(t *testing.T) {
		original, clone := f.newMachine(t, "one.test").boot(), f.newMachine(t, "two.test")
		original.awaitServing("one.test")
		original.Kill()
		clone.dir = original.dir
		clone.boot().awaitServing("two.test")
		clone.wantKubectl()
	})
	t.Run("a restart while the API is down", func(t *testing.T) {
		m := f.newMachine(t, "localhost").boot()
		first := m.awaitServing("localhost")
		m.Kill()
		m.SetAddresses(m.name, "new.test")
		restart := f.StopAPIServer()
		if !m.boot().awaitServing("localhost").Equal(first) {
			t.Error("the stored certificate is not served")
		}
		m.awaitLog("connection refused")
		restart()
		m.awaitServing("new.test")
	})
	t.Run("a rebuilt cluster", func(t *testing.T) {
		rebuilt := newFleet(t, controlplane.Options{})
		rebuilt.approveServing(t)
		m := f.newMachine(t, "localhost").boot()
		m.awaitServing("localhost")
		f.StopAPIServer()
		m.fleet = rebuilt
		m.SetAddresses(m.name, "localhost")
		testfiles.Write(m.path("bootstrap"), rebuilt.bootstrap)
		m.awaitServing("localhost")
		m.wantKubectl()
	})
}
