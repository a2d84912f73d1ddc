package fake_test

import (
	"context"
	"crypto/x509"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// newRequest asks for the client certificate of node-1.
func newRequest() *csr.Request {
	var template csr.Template
	template.Subject.CommonName, template.Subject.Organization = "system:node:node-1", []string{"system:nodes"}
	return testpki.Must(csr.New(testpki.NewKey(), csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName}, template))
}

func TestDelayBackdatingAndLifetime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Delay: time.Minute, Backdate: 5 * time.Minute, Lifetime: time.Hour})
		start := time.Now()
		leaf := testpki.Must(newRequest().Obtain(t.Context(), cluster.CSRs(), nil)).Leaf
		if time.Since(start) != time.Minute || time.Since(leaf.NotBefore) != 5*time.Minute || time.Until(leaf.NotAfter) != time.Hour {
			t.Errorf("after %v, one from %v to %v", time.Since(start), leaf.NotBefore, leaf.NotAfter)
		}
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(cluster.CABundle())
		if _, err := leaf.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: leaf.ExtKeyUsage}); err != nil {
			t.Error(err)
		}
	})
}

func TestDelayedVerdictYieldsToAQuickerOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, request := fake.New(fake.Config{Decide: fake.DenyAll, Delay: time.Minute}), newRequest()
		time.AfterFunc(time.Second, func() { testpki.Must(0, errors.Join(cluster.Approve(request.Name()), cluster.Approve(request.Name()))) })
		testpki.Must(request.Obtain(t.Context(), cluster.CSRs(), nil))
		time.Sleep(time.Hour)
		if got := cluster.Requests()[0].Status.Conditions; len(got) != 1 || got[0].Type != certv1.CertificateApproved {
			t.Error(got)
		}
	})
}

func TestFaults(t *testing.T) {
	refused := errors.New("refused")
	for fault, want := range map[error]struct {
		err      error
		requests int
	}{refused: {refused, 0}, fake.ErrLostReply: {fake.ErrLostReply, 1}, fake.ErrSilence: {context.DeadlineExceeded, 0}} {
		synctest.Test(t, func(t *testing.T) {
			var seen fake.Call
			cluster := fake.New(fake.Config{Fault: func(call fake.Call) error { seen = call; return fault }})
			_, err := newRequest().Obtain(t.Context(), cluster.CSRsAs("alice"), nil)
			if !errors.Is(err, want.err) || len(cluster.Requests()) != want.requests {
				t.Errorf("%v gives %v and %d requests", fault, err, len(cluster.Requests()))
			}
			if seen != (fake.Call{User: "alice", Verb: "create", Resource: "certificatesigningrequests"}) {
				t.Errorf("the call is %+v", seen)
			}
		})
	}
}

func TestObjectsAreCopies(t *testing.T) {
	cluster := fake.New(fake.Config{})
	cluster.SetAddresses("a", "a.test", "::1")
	get := func() []corev1.NodeAddress {
		return testpki.Must(cluster.Nodes().Get(t.Context(), "a", metav1.GetOptions{})).Status.Addresses
	}
	get()[0].Address = "edited"
	if got := get(); got[0] != (corev1.NodeAddress{Type: corev1.NodeHostName, Address: "a.test"}) || got[1].Type != corev1.NodeInternalIP {
		t.Error(got)
	}
}

func TestSlowWatcherIsClosedAndALateOneGetsGone(t *testing.T) {
	cluster := fake.New(fake.Config{})
	watchFromTheStart := func() <-chan watch.Event {
		return testpki.Must(cluster.Nodes().Watch(t.Context(), metav1.ListOptions{ResourceVersion: "1"})).ResultChan()
	}
	slow := watchFromTheStart()
	for range 1100 {
		cluster.SetAddresses("a")
	}
	for range slow {
	}
	if err := apierrors.FromObject((<-watchFromTheStart()).Object); !apierrors.IsResourceExpired(err) {
		t.Errorf("got %v", err)
	}
}
