package node_test

import (
	"context"
	"crypto"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// slowKeys makes each write of a store take this long.
type slowKeys struct {
	*testpki.Vault
	write time.Duration
}

func (k slowKeys) Encode(key crypto.Signer) (*pem.Block, error) {
	time.Sleep(k.write)
	return k.Vault.Encode(key)
}

func TestBootstrapTakesFourCallsOnTwoConnections(t *testing.T) {
	onHost(t, func(h *host) {
		var dials atomic.Int32
		h.config.Keys, h.config.NoServing = slowKeys{new(testpki.Vault), time.Second}, true
		h.config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			dials.Add(1)
			return h.dial(ctx, network, address)
		}
		h.configure(fake.Config{Decide: fake.ApproveAll, Fault: func(call fake.Call) error {
			if _, err := os.Stat(filepath.Join(h.config.Dir, "kubelet-client-pending.key")); call.Verb == "create" && err != nil {
				h.Error("the request left before its key was stored")
			}
			return nil
		}})
		h.boot()
		h.pass(5 * time.Second)
		if calls := h.takeCalls(); !slices.Equal(calls, []string{"create csr", "watch csr", "list nodes", "watch nodes"}) || dials.Load() != 2 {
			h.Errorf("calls %q on %d connections", calls, dials.Load())
		}
	})
}

func TestTokenReplacedDuringTheFirstWriteIsUsed(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Keys = slowKeys{new(testpki.Vault), 100 * time.Millisecond}
		h.boot()
		h.server.Load().RevokeTokens()
		h.newToken()
		h.pass(500 * time.Millisecond)
		h.check(h.Ready())
		if failures := h.Client().Status().Failures; len(failures) > 0 {
			h.Errorf("failures %v", failures)
		}
	})
}

func TestUnreachableServerIsReportedAfterOneDial(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.Dial = func(context.Context, string, string) (net.Conn, error) {
			time.Sleep(10 * time.Second)
			return nil, os.ErrDeadlineExceeded
		}
		h.boot()
		h.pass(10 * time.Second)
		h.wantText(h.Ready().Error(), "i/o timeout")
		h.stop()
		h.pass(10 * time.Second)
	})
}
