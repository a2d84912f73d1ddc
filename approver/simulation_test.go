package approver_test

import (
	"crypto"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/node"
)

const simulatedLifetime = 20 * time.Minute

// A machine runs a real node.Node against the fake's server.
type machine struct {
	config node.Config
	// node is nil while the machine is off.
	node *node.Node
	stop func()
}

// A world is a few pinned machines, an impostor, and an approver.
type world struct {
	hostScene
	server       *fake.Server
	random       *rand.Rand
	machines     []*machine
	impostor     *machine
	stopApprover func()
	revoked      *machine
	returns      int
}

func (w *world) newMachine(name string, key crypto.Signer) *machine {
	dir := w.t.TempDir()
	testfiles.Write(filepath.Join(dir, "shared"), w.server.BootstrapKubeconfig())
	return &machine{stop: func() {}, config: node.Config{
		Name: name, HostKey: key, Dial: w.server.Dial, Logger: slog.New(slog.DiscardHandler), Dir: filepath.Join(dir, "pki"),
		Kubeconfig: filepath.Join(dir, "kubeconfig"), BootstrapKubeconfig: filepath.Join(dir, "shared"),
	}}
}

func (m *machine) switchOff() {
	m.stop()
	m.node = nil
}

func (w *world) boot(m *machine) {
	m.switchOff()
	m.node = testpki.Must(node.New(m.config))
	m.stop = testrun.Start(w.t, m.node.Run)
}

func (w *world) startApprover() {
	w.stopApprover = testrun.Start(w.t, testpki.Must(approver.New(w.config)).Run)
}

func (w *world) step() (event string) {
	m := w.machines[w.random.IntN(len(w.machines))]
	switch w.random.IntN(8) {
	case 0:
		m.switchOff()
		return "switch off"
	case 1, 2:
		m.switchOff()
		w.pass(simulatedLifetime + time.Duration(w.random.Int64N(int64(simulatedLifetime))))
		w.boot(m)
		w.returns++
		return "sleep past expiry"
	case 3:
		m.switchOff()
		w.must(os.RemoveAll(m.config.Dir))
		w.boot(m)
		return "wipe the folder"
	case 4:
		m.config.HostKey = testpki.NewKey()
		w.must(os.RemoveAll(m.config.Dir))
		w.boot(m)
		w.pass(time.Minute)
		w.pin(m.config.Name, m.config.HostKey)
		return "new hardware"
	case 5:
		w.stopApprover()
		w.boot(m)
		w.pass(time.Hour)
		w.startApprover()
		return "an hour without the approver"
	case 6:
		w.impostor.switchOff()
		w.impostor = w.newMachine(m.config.Name, testpki.NewKey())
		w.boot(w.impostor)
		return "an impostor"
	}
	w.ExpireWatches()
	return "410"
}

// pass lets time go by, and then checks and deletes the issued client requests, as the cleaner would.
func (w *world) pass(d time.Duration) {
	pass(d)
	for _, request := range w.Requests() {
		issued, ok := pin.Issued(request)
		if !ok {
			continue
		}
		host := issued.Host
		proof, err := hostkey.Verify(request)
		if err != nil || ssh.FingerprintSHA256(proof.Key) != w.pinOf(host).Fingerprints[0] {
			w.t.Fatalf("%s got a certificate without its pinned key: %v", host, err)
		}
		w.must(w.CSRs().Delete(w.t.Context(), request.Name, metav1.DeleteOptions{}))
	}
}

func TestHostsThatSleepPastExpiryComeBackAndNobodyElseGetsIn(t *testing.T) {
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			inScene(t, func(s *scene) {
				w := &world{hostScene: s.withHosts(), server: s.Serve(nil), random: rand.New(rand.NewPCG(seed, 0))}
				s.t.Cleanup(w.server.Close)
				w.play()
			})
		})
	}
}

func (w *world) play() {
	w.Configure(fake.Config{Lifetime: simulatedLifetime})
	w.impostor = w.newMachine("host-0", nil)
	for i := range 3 {
		m := w.newMachine(fmt.Sprint("host-", i), testpki.NewKey())
		w.SetAddresses(m.config.Name, m.config.Name)
		w.pin(m.config.Name, m.config.HostKey)
		w.machines = append(w.machines, m)
		w.boot(m)
	}
	w.startApprover()
	w.pass(time.Minute)
	for range 12 {
		w.check(w.step())
	}
	w.revoked = w.machines[0]
	w.revoke("host-0", w.revoked.config.HostKey)
	w.boot(w.revoked)
	w.pass(simulatedLifetime)
	w.check("a revocation")
	if w.returns == 0 {
		w.t.Error("no host slept past its expiry")
	}
}

// check wants both certificates on each honest machine that is on, within two minutes, and none elsewhere.
func (w *world) check(event string) {
	w.pass(2 * time.Minute)
	for _, m := range append([]*machine{w.impostor}, w.machines...) {
		if m.node == nil {
			continue
		}
		if m == w.impostor || m == w.revoked {
			if m.node.Client().Current() != nil || m.node.Serving().Current() != nil {
				w.t.Fatalf("after %s, a machine that is shut out has a certificate for %s", event, m.config.Name)
			}
		} else if err := m.node.Ready(); err != nil {
			w.t.Fatalf("after %s, %s is not ready: %v", event, m.config.Name, err)
		}
	}
}
