//go:build e2e

package e2e

import "testing"

func TestAWorkerGetsNoCertificateForTheAPIServersAddress(t *testing.T) {
	r := newApproverRig(t)
	replica := r.launchReady()
	r.SetAddresses("node-1", "127.0.0.1")
	name := r.ask("node-1", "127.0.0.1")
	r.wantLeftPending(replica, name, "in the API server's certificate")
	r.Kubectl("label", "node", "node-1", "node-role.kubernetes.io/control-plane=")
	r.wantIssued(name)
}
