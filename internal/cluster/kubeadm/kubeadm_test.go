package kubeadm

import (
	"context"
	"crypto/x509"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const year = 365 * 24 * time.Hour

// newHost has a CA, and an API server's certificate with this validity.
func newHost(t *testing.T, from, to time.Duration) Host {
	h, ca := Host{Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}, testpki.NewCA("kubernetes", testpki.Valid(-2*year, 8*year))
	leaf := ca.Leaf(testpki.Valid(from, to))
	for file, data := range map[string][]byte{CAFile: ca.Cert, CAKeyFile: ca.Key, "pki/apiserver.crt": leaf.Cert, "pki/apiserver.key": leaf.Key} {
		testpki.Must(0, h.Write(file, data, 0o600))
	}
	return h
}

func TestTheKubeletsExtraFlagsAreKept(t *testing.T) {
	for before, want := range map[string]string{
		"":                                    "KUBELET_EXTRA_ARGS=--x\n",
		"KUBELET_EXTRA_ARGS=\n":               "KUBELET_EXTRA_ARGS=--x \n",
		"KUBELET_EXTRA_ARGS=\"--v=2\"\r\n":    "KUBELET_EXTRA_ARGS=\"--x --v=2\"\r\n",
		"#KUBELET_EXTRA_ARGS=--v=2\nA=b":      "#KUBELET_EXTRA_ARGS=--v=2\nA=b\nKUBELET_EXTRA_ARGS=--x\n",
		"KUBELET_EXTRA_ARGS='--x --v=2'\nA=b": "KUBELET_EXTRA_ARGS='--x --v=2'\nA=b",
	} {
		if got, err := withExtraArg(before, "--x"); got != want || err != nil {
			t.Errorf("%q became %q, %v", before, got, err)
		}
	}
}

func TestAPodRestartsOnceForEachChangeOfItsFiles(t *testing.T) {
	h := newHost(t, -time.Hour, year)
	const manifest = "# Mine.\nmetadata:\n  name: kube-scheduler\nspec:\n  containers:\n  - command: [kube-scheduler]\n"
	testpki.Must(0, h.Write(Scheduler.manifest(), []byte(manifest), 0o600))
	restart := func(kubeconfig string) string {
		testfiles.Write(h.Path("scheduler.conf"), []byte(kubeconfig))
		testpki.Must(0, h.startRestart(Scheduler))
		return string(testfiles.Read(h.Path(Scheduler.manifest())))
	}
	first, again, next := restart("a"), restart("a"), restart("b")
	if first == manifest || again != first || next == first || !strings.HasPrefix(next, "# Mine.\n") || strings.Count(next, filesAnnotation) != 1 {
		t.Errorf("the manifests are:\n%s\n%s\n%s", first, again, next)
	}
}

func TestTheKubeletRestartsOnlyForAPodThatStaysAway(t *testing.T) {
	for name, c := range map[string]struct {
		upAfter, timeout time.Duration
		works            bool
		calls            string
	}{
		"a usual restart":    {upAfter: 45 * time.Second, timeout: time.Hour, works: true},
		"a short timeout":    {upAfter: 45 * time.Second, timeout: 30 * time.Second},
		"a late pod":         {upAfter: 2 * time.Minute, timeout: time.Hour, works: true, calls: "try-restart kubelet.service\n"},
		"a pod that is lost": {upAfter: time.Hour, timeout: time.Hour, calls: "try-restart kubelet.service\n"},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, -time.Hour, year)
			// This systemctl fails, so that no restart is recorded outside the test's folder.
			testpki.Must(0, h.Write("systemctl", []byte("#!/bin/sh\necho \"$@\" >> \"$0.calls\"; exit 1\n"), 0o700))
			t.Setenv("PATH", h.Dir)
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
				defer cancel()
				start := time.Now()
				err := h.awaitPod(ctx, APIServer, func(context.Context) error {
					if time.Since(start) < c.upAfter {
						return errStale
					}
					return nil
				})
				if calls, _ := os.ReadFile(h.Path("systemctl.calls")); string(calls) != c.calls || (err == nil) != c.works {
					t.Errorf("systemctl got %q, and the result is %v", calls, err)
				}
				if waited := time.Since(start); waited+turnLasts/10 >= turnLasts {
					t.Errorf("the host's turn may lapse in a wait of %s", waited)
				}
			})
		})
	}
}

func TestAPodHasTakenOverOnlyOnceTheOldOneHasEnded(t *testing.T) {
	for name, c := range map[string]struct {
		pods          []string
		started, want bool
		age           time.Duration
	}{
		"the old pod alone":         {pods: []string{"old"}},
		"both pods":                 {pods: []string{"old", "new"}, age: time.Minute},
		"no folder can be seen":     {},
		"the new pod alone":         {pods: []string{"new"}, want: true},
		"a folder is left behind":   {pods: []string{"old", "new"}, started: true, age: time.Minute, want: true},
		"the mirror pod is stale":   {pods: []string{"old"}, started: true, age: time.Minute},
		"no startup probe":          {pods: []string{"old", "new"}, started: true, age: time.Second},
		"the folders are elsewhere": {started: true, age: time.Minute, want: true},
	} {
		kubeletDir := fstest.MapFS{"pods/other/containers/etcd/log": {}}
		for _, uid := range c.pods {
			kubeletDir["pods/"+uid+"/containers/kube-apiserver/log"] = &fstest.MapFile{}
		}
		var mirror corev1.Pod
		mirror.Annotations = map[string]string{"kubernetes.io/config.mirror": "new"}
		synctest.Test(t, func(t *testing.T) {
			running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
			running.Running.StartedAt.Time = time.Now().Add(-c.age)
			mirror.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "sidecar", Started: new(true), State: running}, {Name: "kube-apiserver", Started: &c.started, State: running}}
			if got := hasTakenOver(kubeletDir, "kube-apiserver", &mirror); got != c.want {
				t.Errorf("%s: %t", name, got)
			}
		})
	}
}

func TestTheCrossSignedCertificateLeadsToTheOldCAUntilItIsDropped(t *testing.T) {
	h := newHost(t, -time.Hour, year)
	old := testpki.Must(authority.New("kubernetes", testpki.NewKey(), year)) // It has the new one's name.
	cross := testpki.Must(old.CrossSign(testpki.Must(h.CA()).Cert))
	testpki.Must(0, h.Write(CrossFile, pemfile.EncodeCertificates(cross.Raw), 0o644))
	verify := func() (int, error) {
		served := testpki.Must(pemfile.Load(h.Path("pki/apiserver.crt"))).Certificates
		_, err := served[0].Verify(x509.VerifyOptions{Roots: chain.Pool([]*x509.Certificate{old.Cert}), Intermediates: chain.Pool(served[1:])})
		return len(served), err
	}
	testpki.Must(0, errors.Join(h.KeepCross(), h.KeepCross()))
	if length, err := verify(); length != 2 || err != nil {
		t.Errorf("the chain has %d certificates: %v", length, err)
	}
	testpki.Must(0, errors.Join(h.DropCross(), h.KeepCross()))
	if length, err := verify(); length != 1 || err == nil {
		t.Errorf("after the drop it has %d: %v", length, err)
	}
}

func TestAKubeadmThatRenewsNothingIsNoSuccess(t *testing.T) {
	h := newHost(t, -year, -time.Hour)
	h.Kubeadm = "true"
	if _, err := h.Renew(t.Context(), func(Leaf) bool { return true }); err == nil || !strings.Contains(err.Error(), "without a new valid certificate") {
		t.Error(err)
	}
}

func TestUnderAnExternalCATheKeeperOnlyReports(t *testing.T) {
	k := Keeper{Host: newHost(t, -year, 24*time.Hour)}
	testpki.Must(0, os.Remove(k.Path(CAKeyFile)))
	k.judgeControlPlane(k.renewDue(t.Context())) // It has no kubeadm to run.
	if err := k.controlPlane.Load().conditions.Err(health.Attention); err == nil || !strings.HasSuffix(err.Error(), "its CA is external, so renew it there") {
		t.Error(err)
	}
	if first := k.FirstDue(); k.LocalSigner() != nil || !first.RotateAt.Before(time.Now()) {
		t.Errorf("it would sign, or reports %+v", first)
	}
}
