package node_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/node"
)

func (h *host) offer(bundle []byte) {
	h.check(h.SetCAs(bundle))
	h.pass(time.Second)
}

func (h *host) wantCAs(bundle []byte) {
	h.Helper()
	if !bytes.Equal(h.CAs(), bundle) || !bytes.Equal(h.wantWorkingKubeconfig().CAData, bundle) {
		h.Errorf("the node has %d CAs, or its kubeconfig has others; %+v", bytes.Count(h.CAs(), []byte("BEGIN")), h.Status())
	}
}

// rollOver leaves the cluster and the running node with the new CA alone, which it returns.
func (h *host) rollOver() []byte {
	h.config.FollowCAs = true
	h.boot()
	next := h.cluster.AddCA()
	h.offer(h.cluster.CABundle())
	h.wantCAs(h.cluster.CABundle())
	h.cluster.SwitchCA()
	h.Client().Renew()
	h.pass(time.Second)
	h.cluster.RetireCAs()
	h.offer(next)
	h.wantCAs(next)
	h.wantRequests(2, 2)
	return next
}

func TestCAsOutlastARestartAndABootstrapWithTheOldCA(t *testing.T) {
	onHost(t, func(h *host) {
		next := h.rollOver()
		h.stop()
		h.check(os.Remove(h.config.Kubeconfig))
		h.pass(2 * lifetime)
		h.boot()
		h.check(h.Ready())
		h.wantCAs(next)
	})
}

func TestABundleWithoutTheServersCAWaits(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.FollowCAs = true
		h.boot()
		old, next := h.cluster.CABundle(), h.cluster.AddCA()
		h.offer(next)
		h.pass(time.Hour)
		h.wantCAs(old)
		if h.wantText(h.Status().CAErr.Error(), "does not verify"); h.log.Count("keeping the present CAs") != 1 {
			h.Errorf("said so %d times", h.log.Count("keeping the present CAs"))
		}
		// The open connection still shows the old certificate, under which old would pass.
		h.cluster.SwitchCA()
		h.pass(time.Minute)
		h.wantCAs(next)
		h.check(h.Status().CAErr)
		h.offer(old)
		h.wantCAs(next)
	})
}

func TestAFollowedBundleDoesNotHideARebuiltCluster(t *testing.T) {
	onHost(t, func(h *host) {
		h.rollOver()
		h.rebuildCluster()
		h.newToken()
		h.pass(time.Minute)
		h.wantRequests(1, 1)
		h.offer(h.cluster.CABundle())
		h.wantCAs(h.cluster.CABundle())
	})
}

func TestABundleThatCannotBeStoredIsNotClaimed(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.FollowCAs = true
		h.boot()
		old, file := h.cluster.CABundle(), filepath.Join(h.config.Dir, node.CAFile)
		h.check(os.Remove(file))
		h.check(os.Mkdir(file, 0o700))
		h.cluster.AddCA()
		h.offer(h.cluster.CABundle())
		h.wantCAs(old)
		h.wantText(h.Status().CAErr.Error(), "cannot store")
		h.check(os.Remove(file))
		h.pass(time.Minute)
		h.wantCAs(h.cluster.CABundle())

		testfiles.Write(file, []byte("damaged"))
		h.boot()
		h.wantCAs(h.cluster.CABundle())
	})
}

func TestTheKubeconfigsCAsStandInUntilABundleComes(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.FollowCAs = true
		for range 2 {
			h.rebuildCluster()
			h.newToken()
			testpki.Must(node.New(h.config)).Close()
			if file := testfiles.Read(filepath.Join(h.config.Dir, node.CAFile)); !bytes.HasSuffix(file, h.cluster.CABundle()) || bytes.Count(file, []byte("BEGIN")) != 1 {
				h.Errorf("the file has:\n%s", file)
			}
		}
	})
}

func TestABundleIsAdoptedWhileTheServerAnswersNoRequest(t *testing.T) {
	onHost(t, func(h *host) {
		h.config.FollowCAs = true
		h.boot()
		h.takeCalls()
		h.configure(fake.Config{Fault: func(fake.Call) error { return fake.ErrSilence }})
		h.cluster.AddCA()
		h.offer(h.cluster.CABundle())
		if calls := h.takeCalls(); len(calls) > 0 || !bytes.Equal(h.CAs(), h.cluster.CABundle()) {
			h.Errorf("calls %q; %+v", calls, h.Status())
		}
	})
}
