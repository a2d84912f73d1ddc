package manager_test

import (
	"crypto/x509"
	"errors"
	"maps"
	"os"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"pgregory.net/rapid"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
)

func pause() *rapid.Generator[time.Duration] {
	return rapid.SampledFrom([]time.Duration{0, time.Second, 15 * time.Second, 2 * time.Minute, 20 * time.Minute, 2 * time.Hour})
}

func pick[T any](w *world, label string, choices ...T) T {
	return choices[rapid.IntRange(0, len(choices)-1).Draw(w.t, label)]
}

// events is all that can happen in a history.
func events() map[string]func(*world) {
	return map[string]func(*world){
		"restart": (*world).restart,
		"kill": func(w *world) {
			stepsLeft := rapid.IntRange(1, 12).Draw(w.t, "steps to live")
			w.change(func() { w.process.stepsLeft = stepsLeft })
		},
		"damage the current file": (*world).damage,
		"disk errors": func(w *world) {
			kind := rapid.IntRange(0, 7).Draw(w.t, "failing writes")
			w.change(func() { w.faults.noSave, w.faults.noPending, w.faults.lateFailure = kind&1 > 0, kind&2 > 0, kind&4 > 0 })
		},
		"a slow or hanging disk": func(w *world) {
			delay := pick(w, "for each write", 0, 1700*time.Millisecond, 7300*time.Millisecond, 50*time.Minute)
			w.change(func() { w.faults.writeDelay = delay })
		},
		"the store is emptied": func(w *world) {
			w.change(func() { w.excuse(); w.memory, w.durable = store.Memory{}, nil })
			if w.folder.Dir != "" {
				testpki.Must(0, os.RemoveAll(w.folder.Dir))
			}
		},

		"API errors": func(w *world) {
			err := pick[error](w, "error", fake.ErrLostReply, errRefused, fake.ErrSilence, apierrors.NewTooManyRequests("busy", 45),
				apierrors.NewInternalError(errRefused), apierrors.NewUnauthorized("expired"), nil)
			pattern := pick[uint8](w, "calls that fail", 0xff, 0b01010101, 0b00010001, 0b11101110)
			w.change(func() { w.faults.api, w.faults.apiPattern = err, pattern })
		},
		"silent watches": func(w *world) { w.change(func() { w.faults.silentWatches = !w.faults.silentWatches }) },
		"end the watches": func(w *world) {
			w.change(w.disturbed)
			pick(w, "closed or expired", w.cluster.CloseWatches, w.cluster.ExpireWatches)()
		},

		"another approver": func(w *world) {
			decide, delay := pick(w, "approver", nil, fake.DenyAll, fake.ApproveAll), pick(w, "delay", 0, 5*time.Second)
			down := pick(w, "signer down", false, false, true)
			w.change(func() { w.behaviour.Decide, w.behaviour.Delay, w.behaviour.SignerDown = decide, delay, down })
		},
		"another signer":       (*world).changeSigner,
		"an operator steps in": (*world).operate,

		"other names": func(w *world) { w.want(pick(w, "names", templates()...)) },
		"flapping names": func(w *world) {
			pair := [2][]string{pick(w, "names", templates()...), pick(w, "names", templates()...)}
			for i := range pick(w, "flaps", 3, 14) {
				w.want(pair[i%2])
				w.settle()
				w.pass(time.Second)
			}
		},
		"renew": func(w *world) { w.change(func() { w.disturbed(); w.changeBudget = budget{} }); w.process.Renew() },
		"rejection": func(w *world) {
			cause := pick(w, "cause", errUnauthorized, nil)
			w.change(func() { w.disturbed(); w.excuse(); w.rejected = w.process.Current() })
			w.process.SetRejected(w.process.Current(), cause)
		},

		"suspend": func(w *world) {
			d := pick(w, "for", 10*time.Minute, 55*time.Minute, 30*day)
			w.clusterClock.step(d)
			w.stepHostClock(d)
		},
		"wrong clock":   func(w *world) { w.stepHostClock(pick(w, "step", -3*time.Minute, 3*time.Minute, -day, day)) },
		"right clock":   (*world).correctClock,
		"faults let up": (*world).healCluster,
	}
}

func templates() [][]string {
	return [][]string{{"a.test", "b.test"}, {"a.test"}, {"b.test"}, {"b.test", "c.test"}, nil}
}

func (w *world) want(names []string) {
	w.change(func() { w.disturbed(); w.excuse(); w.wanted = names })
	w.tell()
}

func (w *world) stepHostClock(d time.Duration) {
	w.change(func() { w.disturbed(); w.excuse(); w.changeBudget = budget{} })
	w.hostClock.step(d)
	w.steppedAt = time.Now()
}

func (w *world) correctClock() {
	if skew := w.skew(); skew != 0 {
		w.stepHostClock(-skew)
	}
}

func (w *world) skew() time.Duration { return w.hostClock.Now().Sub(w.clusterClock.Now()) }

func (w *world) changeSigner() {
	caExpiry := w.clusterClock.Now().Add(10 * time.Minute)
	signers := map[string]func(*fake.Config){
		"backdates short ones": func(c *fake.Config) { c.Backdate, c.Lifetime = 5*time.Minute, 30*time.Second },
		"has an intermediate":  func(c *fake.Config) { c.Intermediate = true },
		"adds a name":          signing(func(c *x509.Certificate) { c.DNSNames = append(c.DNSNames, "extra.test") }),
		"drops a name":         leavingOut("b.test"),
		"has an expiring CA":   signing(func(c *x509.Certificate) { c.NotBefore, c.NotAfter = c.NotBefore.Add(-time.Hour), caExpiry }),
	}
	for cause, edit := range badAnswers() {
		signers["is wrong: "+cause] = signing(edit)
	}
	signer := signers[rapid.SampledFrom(slices.Sorted(maps.Keys(signers))).Draw(w.t, "the signer")]
	w.change(func() {
		w.behaviour.Edit, w.behaviour.Backdate, w.behaviour.Lifetime = nil, 0, healthyLifetime
		signer(&w.behaviour)
	})
}

// operate acts on the latest request. Errors mean that it is decided already, or gone.
func (w *world) operate() {
	name := w.snapshot().latest.name
	w.change(w.disturbed)
	switch pick(w, "verb", "approve", "deny", "fail", "delete") {
	case "approve":
		_ = w.cluster.Approve(name)
	case "deny":
		_ = w.cluster.Deny(name, "no")
	case "fail":
		_ = w.cluster.Fail(name, "no")
	case "delete":
		w.change(func() { w.latest.excused = w.latest.excused || w.isSpent(name) })
		_ = w.cluster.Delete(name)
	}
}

func (w *world) damage() {
	if w.folder.Dir == "" {
		return
	}
	w.process.stop()
	if err := os.Truncate(w.folder.CurrentPath(), pick[int64](w, "size", 0, 300)); err != nil && !errors.Is(err, os.ErrNotExist) {
		w.t.Fatal(err)
	}
	fallback, err := store.Read(w.folder)
	if err != nil {
		w.t.Fatalf("the store does not load: %v", err)
	}
	w.change(func() {
		w.excuse()
		if fallback.Current != nil {
			w.durable = fallback.Current.Pair.Leaf
		} else {
			w.durable = nil
		}
	})
	w.start()
}

// heal ends every fault. What the faults left behind, in the cluster and on the host, stays.
func (w *world) heal() {
	w.change(func() { w.process.stepsLeft = 0 })
	w.correctClock()
	w.healCluster()
	w.process.SetRejected(nil, nil)
	w.settle()
	if w.wanted == nil {
		w.want([]string{"a.test"})
	}
	for _, request := range w.cluster.Requests() {
		if !slices.ContainsFunc(request.Status.Conditions, isRefusal) {
			_ = w.cluster.Approve(request.Name)
		}
	}
	w.settle()
}

func isRefusal(c certv1.CertificateSigningRequestCondition) bool {
	return c.Type != certv1.CertificateApproved
}
