package secret_test

import (
	"context"
	"crypto/tls"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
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
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/store/secret"
)

// An api holds one Secret, and checks resourceVersions as a server does.
type api struct {
	mu      sync.Mutex
	object  *corev1.Secret
	version int
	calls   int
	down    bool
	watches []*watch.RaceFreeFakeWatcher
}

var secrets = corev1.Resource("secrets")

// call takes a moment, so that replicas overlap.
func call[T any](a *api, do func() (T, error)) (none T, err error) {
	time.Sleep(time.Millisecond)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls++
	if a.down {
		return none, errors.New("connection refused")
	}
	return do()
}

func (a *api) put(object *corev1.Secret) *corev1.Secret {
	a.version++
	event := watch.Event{Type: watch.Deleted, Object: a.object}
	a.object = object.DeepCopy()
	if object != nil {
		a.object.ResourceVersion = fmt.Sprint(a.version)
		event = watch.Event{Type: watch.Modified, Object: a.object}
	}
	for _, w := range a.watches {
		w.Action(event.Type, event.Object.DeepCopyObject())
	}
	return a.object.DeepCopy()
}

func (a *api) Get(_ context.Context, name string, _ metav1.GetOptions) (*corev1.Secret, error) {
	return call(a, func() (*corev1.Secret, error) {
		if a.object == nil {
			return nil, apierrors.NewNotFound(secrets, name)
		}
		return a.object.DeepCopy(), nil
	})
}

func (a *api) List(context.Context, metav1.ListOptions) (*corev1.SecretList, error) {
	return call(a, func() (*corev1.SecretList, error) {
		list := &corev1.SecretList{ListMeta: metav1.ListMeta{ResourceVersion: fmt.Sprint(a.version)}}
		if a.object != nil {
			list.Items = append(list.Items, *a.object.DeepCopy())
		}
		return list, nil
	})
}

func (a *api) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return call(a, func() (watch.Interface, error) {
		w := watch.NewRaceFreeFake()
		if a.object != nil && options.ResourceVersion != a.object.ResourceVersion {
			w.Modify(a.object.DeepCopy())
		}
		a.watches = append(slices.DeleteFunc(a.watches, (*watch.RaceFreeFakeWatcher).IsStopped), w)
		return w, nil
	})
}

func (a *api) Create(_ context.Context, object *corev1.Secret, _ metav1.CreateOptions) (*corev1.Secret, error) {
	return call(a, func() (*corev1.Secret, error) {
		if a.object != nil {
			return nil, apierrors.NewAlreadyExists(secrets, object.Name)
		}
		return a.put(object), nil
	})
}

func (a *api) Update(_ context.Context, object *corev1.Secret, _ metav1.UpdateOptions) (*corev1.Secret, error) {
	return call(a, func() (*corev1.Secret, error) {
		if a.object == nil {
			return nil, apierrors.NewNotFound(secrets, object.Name)
		} else if object.ResourceVersion != a.object.ResourceVersion {
			return nil, apierrors.NewConflict(secrets, object.Name, errors.New("stale"))
		}
		return a.put(object), nil
	})
}

// A deployment is replicas on one Secret, in a cluster that signs for an hour.
type deployment struct {
	t        *testing.T
	api      api
	cluster  *fake.Cluster
	replicas []*manager.Manager
}

func deploy(t *testing.T, test func(*deployment)) {
	synctest.Test(t, func(t *testing.T) {
		test(&deployment{t: t, cluster: fake.New(fake.Config{Decide: fake.ApproveAll, Delay: time.Second, Lifetime: time.Hour})})
	})
}

func (d *deployment) start(replicas int, commonName string) (stop func()) {
	for range replicas {
		m := testpki.Must(manager.New(manager.Config{
			Spec: csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName}, Template: &csr.Template{Subject: pkix.Name{CommonName: commonName}},
			Store: testpki.Must(secret.New(secret.Config{Client: &d.api, Name: "hub"})), Client: d.cluster.CSRs(), Logger: slog.New(slog.DiscardHandler),
		}))
		d.replicas, stop = append(d.replicas, m), testrun.Start(d.t, m.Run)
	}
	return stop
}

func (d *deployment) change(edit func(*api)) {
	d.api.mu.Lock()
	defer d.api.mu.Unlock()
	edit(&d.api)
}

func (d *deployment) edit(edit func(map[string][]byte)) {
	d.change(func(a *api) {
		object := a.object.DeepCopy()
		edit(object.Data)
		a.put(object)
	})
}

// wantAgreement waits a minute, and wants every replica to serve the Secret's pair.
func (d *deployment) wantAgreement(requests int) *corev1.Secret {
	d.t.Helper()
	time.Sleep(time.Minute)
	object := testpki.Must(d.api.Get(d.t.Context(), "hub", metav1.GetOptions{}))
	pair := testpki.Must(tls.X509KeyPair(object.Data["tls.crt"], object.Data["tls.key"]))
	for i, m := range d.replicas {
		if s := m.Status(); s.State != manager.Idle || s.StoreErr != nil || !m.Current().Leaf.Equal(pair.Leaf) {
			d.t.Fatalf("replica %d does not serve the Secret's pair: %s", i, s)
		}
	}
	if got := len(d.cluster.Requests()); got != requests || object.Data["certrotor-pending.key"] != nil {
		d.t.Fatalf("%d requests, want %d, and the Secret has %v", got, requests, slices.Sorted(maps.Keys(object.Data)))
	}
	return object
}

func TestReplicasMakeOneRequestForEachCertificate(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.start(5, "hub")
		if got := d.wantAgreement(1).Type; got != corev1.SecretTypeTLS {
			d.t.Errorf("the type is %s", got)
		}
		for requests := 2; requests < 8; requests++ {
			<-d.replicas[0].Changed()
			d.wantAgreement(requests)
		}
		d.replicas[3].Renew()
		d.wantAgreement(8)
		d.start(1, "hub")
		d.wantAgreement(8)
	})
}

func TestReplicaTakesOverTheRequestOfOneThatWent(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.cluster.Configure(fake.Config{})
		stop := d.start(1, "hub")
		time.Sleep(time.Minute)
		stop()
		d.replicas = nil
		d.start(2, "hub")
		time.Sleep(time.Minute)
		testpki.Must(0, d.cluster.Approve(d.cluster.Requests()[0].Name))
		d.wantAgreement(1)
	})
}

func TestReplicasShareTheRequestAfterADenial(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.cluster.Configure(fake.Config{Decide: fake.DenyAll})
		d.start(3, "hub")
		time.Sleep(5 * time.Second)
		d.cluster.Configure(fake.Config{Decide: fake.ApproveAll})
		d.wantAgreement(2)
	})
}

func TestSecretHealsAndKeepsOtherKeys(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.start(2, "hub")
		d.wantAgreement(1)
		d.change(func(a *api) { a.put(nil) })
		d.wantAgreement(1)
		for _, key := range []string{"tls.crt", "tls.key"} {
			d.edit(func(data map[string][]byte) { data[key], data["ca.crt"] = data[key][:100], []byte("theirs") })
			d.wantAgreement(1)
		}
		d.replicas[0].Renew()
		if got := string(d.wantAgreement(2).Data["ca.crt"]); got != "theirs" {
			d.t.Errorf("ca.crt is %q", got)
		}
	})
}

func TestOutageStopsNeitherServingNorAStart(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.start(1, "hub")
		d.wantAgreement(1)
		d.change(func(a *api) { a.down = true })
		d.start(1, "hub")
		time.Sleep(20 * time.Minute)
		if s := d.replicas[1].Status(); d.replicas[0].Current() == nil || s.State != manager.Loading || !strings.Contains(s.String(), "connection refused") {
			d.t.Fatalf("the replicas say %q and %q", d.replicas[0].Status(), s)
		}
		d.change(func(a *api) { a.down = false })
		d.wantAgreement(1)
	})
}

func TestReplicasWithOtherNamesDoNotFight(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.start(1, "old")
		d.wantAgreement(1)
		d.start(1, "new")
		time.Sleep(time.Minute)
		var before, after int
		d.change(func(a *api) { before = a.calls })
		time.Sleep(3 * time.Minute)
		d.change(func(a *api) { after = a.calls })
		old, next := d.replicas[0].Current().Leaf.Subject.CommonName, d.replicas[1].Current().Leaf.Subject.CommonName
		if len(d.cluster.Requests()) != 2 || after != before || old != "old" || next != "new" {
			d.t.Errorf("%d requests and %d calls at rest, serving %s and %s", len(d.cluster.Requests()), after-before, old, next)
		}
	})
}

func TestKeyOfAnotherKindIsLeftAlone(t *testing.T) {
	deploy(t, func(d *deployment) {
		const block = "-----BEGIN TSS2 PRIVATE KEY-----\nAAAA\n-----END TSS2 PRIVATE KEY-----\n"
		d.api.put(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "hub"}, Data: map[string][]byte{
			"tls.key": []byte(block), "certrotor-note": []byte(`# certrotor/v1 {"sha256":"00"}`),
		}})
		d.start(1, "hub")
		time.Sleep(time.Minute)
		d.change(func(a *api) {
			if s := d.replicas[0].Status(); !strings.Contains(s.String(), "TSS2 PRIVATE KEY") || a.version != 1 {
				d.t.Errorf("%s, after %d writes", s, a.version-1)
			}
		})
	})
}

func TestSomeoneElsesPairStaysUntilItIsGivenUp(t *testing.T) {
	for _, replacesOurs := range []bool{false, true} {
		deploy(t, func(d *deployment) {
			theirs := testpki.NewCA("theirs")
			d.api.put(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "hub"}, Data: map[string][]byte{"tls.crt": nil, "tls.key": nil}})
			if replacesOurs {
				d.start(1, "hub")
				d.wantAgreement(1)
			}
			d.edit(func(data map[string][]byte) { data["tls.crt"], data["tls.key"] = theirs.Cert, theirs.Key })
			if !replacesOurs {
				d.start(1, "hub")
			}
			for _, wait := range []time.Duration{time.Second, 2 * time.Hour} {
				time.Sleep(wait)
				d.change(func(a *api) {
					if s := d.replicas[0].Status(); !errors.Is(s.StoreErr, store.ErrForeign) || !slices.Equal(a.object.Data["tls.key"], theirs.Key) {
						d.t.Fatalf("their key is gone, or the status is: %s", s)
					}
				})
			}
			d.change(func(a *api) {
				object := a.object.DeepCopy()
				object.Annotations = map[string]string{secret.TakeOverAnnotation: "true"}
				a.put(object)
			})
			time.Sleep(time.Minute)
			if object := d.wantAgreement(len(d.cluster.Requests())); len(object.Annotations) > 0 || slices.Equal(object.Data["tls.key"], theirs.Key) {
				d.t.Errorf("after the take-over it has their key, or the annotations %v", object.Annotations)
			}
		})
	}
}

func TestReplicasAgreeAfterTheSecretIsRestoredFromABackup(t *testing.T) {
	deploy(t, func(d *deployment) {
		d.start(2, "hub")
		backup := d.wantAgreement(1).Data
		d.replicas[0].Renew()
		d.wantAgreement(2)
		d.edit(func(data map[string][]byte) { maps.Copy(data, backup) })
		d.start(1, "hub")
		if slices.Equal(d.wantAgreement(2).Data["tls.crt"], backup["tls.crt"]) {
			d.t.Error("they agree on the older certificate")
		}
	})
}
