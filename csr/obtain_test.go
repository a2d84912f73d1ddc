package csr_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509/pkix"
	"errors"
	"slices"
	"strings"
	"testing"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func requestFor(key crypto.Signer) *csr.Request {
	return testpki.Must(csr.New(key, serving(), hosts("a.test")))
}

// obtainWhile calls Obtain, and each step in turn as Obtain comes to rest.
func obtainWhile(t *testing.T, request *csr.Request, client csr.Client, steps ...func()) (pair *tls.Certificate, stages []csr.Stage, err error) {
	ctx, cancel := context.WithTimeout(t.Context(), 24*time.Hour)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		pair, err = request.Obtain(ctx, client, func(stage csr.Stage) { stages = append(stages, stage) })
	}()
	for _, step := range steps {
		synctest.Wait()
		step()
	}
	<-done
	return pair, stages, err
}

func wantOutcome(t *testing.T, err error, outcome csr.Outcome, text string) {
	t.Helper()
	if ended, ok := errors.AsType[*csr.Error](err); !ok || ended.Outcome != outcome || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %s with %q", err, outcome, text)
	}
}

func TestObtainCreatesAndThenWatches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var verbs []string
		cluster := fake.New(fake.Config{SignerDown: true, Fault: func(c fake.Call) error { verbs = append(verbs, c.Verb); return nil }})
		key := testpki.NewKey()
		request := testpki.Must(csr.New(key, csr.Spec{SignerName: serving().SignerName, Lifetime: time.Hour}, hosts("a.test")))
		pair, stages, err := obtainWhile(t, request, cluster.CSRs(),
			func() { _ = cluster.Approve(request.Name()) },
			func() { cluster.Configure(fake.Config{Intermediate: true}) })
		if err != nil || pair.PrivateKey != key || len(pair.Certificate) != 2 || time.Until(pair.Leaf.NotAfter) != time.Hour {
			t.Fatalf("not our key with the whole chain for an hour: %v", err)
		}
		if !slices.Equal(verbs, []string{"create", "watch"}) || !slices.Equal(stages, []csr.Stage{csr.AwaitingApproval, csr.AwaitingSignature}) {
			t.Errorf("calls %v, stages %q", verbs, stages)
		}
		if sent := cluster.Requests()[0].Spec.Request; bytes.Count(sent, []byte("BEGIN")) != 1 || bytes.Contains(sent, []byte("KEY-")) {
			t.Error("more than the request was sent")
		}
	})
}

func TestOutcomesCanBeToldApart(t *testing.T) {
	for outcome, test := range map[csr.Outcome]struct {
		end  func(c *fake.Cluster, name string) error
		text string
	}{
		csr.Denied: {func(c *fake.Cluster, name string) error { return c.Deny(name, "no\n\x1b[2J") }, `was denied: "FakeDenied: no\n\x1b[2J"`},
		csr.Failed: {
			func(c *fake.Cluster, name string) error {
				return errors.Join(c.Approve(name), c.Fail(name, "bad usage"))
			}, "bad usage",
		},
		csr.Deleted: {(*fake.Cluster).Delete, "was deleted"},
	} {
		synctest.Test(t, func(t *testing.T) {
			cluster, request := fake.New(fake.Config{SignerDown: true}), requestFor(testpki.NewKey())
			_, _, err := obtainWhile(t, request, cluster.CSRs(), func() { testpki.Must(0, test.end(cluster, request.Name())) })
			wantOutcome(t, err, outcome, test.text)
		})
	}
}

func TestRequestIsFoundAgainByItsKey(t *testing.T) {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Fault: func(fake.Call) error { return fake.ErrLostReply }})
	key := testpki.NewKey()
	if _, err := requestFor(key).Obtain(t.Context(), cluster.CSRs(), nil); !errors.Is(err, fake.ErrLostReply) {
		t.Fatalf("got %v", err)
	}
	cluster.Configure(fake.Config{})
	if _, err := requestFor(key).Obtain(t.Context(), cluster.CSRs(), nil); err != nil || len(cluster.Requests()) != 1 {
		t.Errorf("%d requests: %v", len(cluster.Requests()), err)
	}
}

func TestWaitingEndsWithTheContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if _, _, err := obtainWhile(t, requestFor(testpki.NewKey()), fake.New(fake.Config{}).CSRs()); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}

func TestARefusedWatchRepeatsNoCreateAndIsReportedIfItLasts(t *testing.T) {
	for refusedFor, issued := range map[time.Duration]bool{time.Minute: true, time.Hour: false} {
		synctest.Test(t, func(t *testing.T) {
			began, others := time.Now(), 0
			cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Fault: func(c fake.Call) error {
				if c.Verb != "watch" {
					others++
				} else if time.Since(began) < refusedFor {
					return apierrors.NewTooManyRequests("", 1)
				}
				return nil
			}})
			pair, _, err := obtainWhile(t, requestFor(testpki.NewKey()), cluster.CSRs())
			if (pair != nil) != issued || apierrors.IsTooManyRequests(err) == issued || others != 1 || time.Since(began) > 3*time.Minute {
				t.Errorf("%d calls besides watches in %v: %v", others, time.Since(began), err)
			}
		})
	}
}

func TestTheOtherNamesOfAnEmptySubjectAreCritical(t *testing.T) {
	for _, name := range []string{"", "db"} {
		request := testpki.Must(csr.New(testpki.NewKey(), serving(), csr.Template{Subject: pkix.Name{CommonName: name}, DNSNames: []string{"db.test"}}))
		filed := new(refusing)
		_, _ = request.Obtain(t.Context(), filed, nil)
		if got := testpki.Must(csrobject.Parse(filed.request)); len(got.Extensions) != 1 || got.Extensions[0].Critical != (name == "") || got.DNSNames[0] != "db.test" {
			t.Errorf("with the common name %q: %v", name, got.Extensions)
		}
	}
}

type refusing struct {
	csr.Client
	request []byte
}

func (r *refusing) Create(_ context.Context, object *certv1.CertificateSigningRequest, _ metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	r.request = object.Spec.Request
	return nil, errors.New("refused")
}
