package certificate_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	typedv1 "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/compat/certificate"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func init() {
	// client-go's second handler paces errors by a time from outside testing/synctest.
	utilruntime.ErrorHandlers = utilruntime.ErrorHandlers[:1]
}

// TestNeverWorseOffThanClientGo plays the same random history to a program on each library.
func TestNeverWorseOffThanClientGo(t *testing.T) {
	seeds, recovered := uint64(100), 0
	if testing.Short() {
		seeds = 30
	}
	for seed := range seeds {
		var faults [2]error
		var history []string
		for i, name := range []string{"client-go", "certrotor"} {
			dir := t.TempDir()
			synctest.Test(t, func(t *testing.T) { history, faults[i] = live(t, libraries[name], dir, seed) })
		}
		if faults[0] == nil {
			recovered++
			if faults[1] != nil {
				t.Errorf("seed %d: %v, after %q", seed, faults[1], history)
			}
		}
	}
	if recovered < int(seeds)/3 {
		t.Errorf("only %d histories of %d compare anything", recovered, seeds)
	}
}

// A daemon uses its certificate as a kubelet does: through a kubeconfig that names the current file, or else a token.
type daemon struct {
	library
	t                     *testing.T
	dir                   string
	cluster               *fake.Cluster
	wrapped, bootstrapped bool
	files                 certificate.FileStore
	manager               certificate.Manager

	mu                                  sync.Mutex
	host                                string
	denying, outage, badToken, diskFull bool
}

// live returns what happened, and why the daemon lacks a usable certificate and file once every fault has ended.
func live(t *testing.T, lib library, dir string, seed uint64) (history []string, fault error) {
	random := rand.New(rand.NewPCG(seed, 0))
	d := &daemon{library: lib, t: t, dir: dir, host: "a.test", wrapped: random.IntN(2) == 0, bootstrapped: random.IntN(2) == 0}
	d.cluster = fake.New(fake.Config{Lifetime: 40 * time.Minute, Decide: d.decide, Fault: func(fake.Call) (err error) {
		d.locked(func() {
			if d.outage {
				err = apierrors.NewInternalError(errors.New("etcd is down"))
			}
		})
		return err
	}})
	toggle := func(fault *bool) func() { return func() { d.locked(func() { *fault = !*fault }) } }
	events := []struct {
		name   string
		happen func()
	}{
		{"restart", d.start}, {"restart", d.start}, {"stop", d.stop},
		{"truncate", func() { _ = os.Truncate(d.files.CurrentPath(), 0) }},
		{"delete", func() { _ = os.Remove(d.files.CurrentPath()) }},
		{"denials", toggle(&d.denying)}, {"outage", toggle(&d.outage)}, {"token", toggle(&d.badToken)}, {"disk", toggle(&d.diskFull)},
		{"names", func() { d.locked(func() { d.host = fmt.Sprintf("%c.test", 'a'+random.IntN(3)) }) }},
	}
	history = []string{fmt.Sprint("wrapped=", d.wrapped, " bootstrapped=", d.bootstrapped)}
	d.start()
	for range 2 + random.IntN(8) {
		pause, event := []time.Duration{2 * time.Second, time.Minute, 20 * time.Minute, 45 * time.Minute}[random.IntN(4)], events[random.IntN(len(events))]
		time.Sleep(pause + time.Millisecond)
		event.happen()
		history = append(history, pause.String(), event.name)
	}
	d.locked(func() { d.denying, d.outage, d.badToken, d.diskFull = false, false, false, false })
	if d.manager == nil {
		d.start()
	}
	time.Sleep(17 * time.Minute) // client-go waits a quarter of an hour for an answer.
	fault = d.check()
	d.stop()
	time.Sleep(48 * time.Hour) // Its timers outlive Stop.
	return history, fault
}

func (d *daemon) locked(use func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	use()
}

func (d *daemon) decide(request *certv1.CertificateSigningRequest) (verdict fake.Verdict) {
	d.locked(func() {
		if d.denying {
			verdict = fake.Denied
		} else if request.Spec.Username != "stranger" {
			verdict = fake.Approved
		}
	})
	return verdict
}

func (d *daemon) stop() {
	if d.manager != nil {
		d.manager.Stop()
		d.manager = nil
		time.Sleep(2 * time.Second)
	}
}

func (d *daemon) start() {
	d.stop()
	d.files = testpki.Must(d.newFileStore("agent", d.dir, d.dir, "", ""))
	files, ctx := d.files, klog.NewContext(d.t.Context(), logr.Discard())
	config := certificate.Config{
		SignerName: "example.com/agents", GetUsages: certificate.DefaultKubeletClientGetUsages, CertificateStore: faultyStore{files, d}, Ctx: &ctx,
		GetTemplate: func() (wanted *x509.CertificateRequest) {
			d.locked(func() { wanted = template(d.host) })
			return wanted
		},
		ClientsetFn: func(current *tls.Certificate) (kubernetes.Interface, error) {
			return d.connect(current, files.CurrentPath())
		},
	}
	if d.bootstrapped {
		pair := testpki.NewCA("ca").Leaf(testpki.Valid(-time.Minute, 24*time.Hour))
		config.BootstrapCertificatePEM, config.BootstrapKeyPEM = pair.Cert, pair.Key
	}
	if m, err := d.newManager(&config); err == nil {
		d.manager = m
		m.Start()
	}
}

func (d *daemon) connect(current *tls.Certificate, path string) (kubernetes.Interface, error) {
	user := "token"
	d.locked(func() {
		if d.badToken {
			user = "stranger"
		}
	})
	if current != nil {
		pair, err := loadValid(path)
		if err != nil {
			return nil, err
		}
		user = pair.Leaf.Subject.CommonName
	}
	return clientset{client: d.cluster.CSRsAs(user)}, nil
}

func loadValid(path string) (*tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(path, path)
	if err == nil && time.Now().After(pair.Leaf.NotAfter) {
		return nil, errors.New("the file has expired")
	}
	return &pair, err
}

func (d *daemon) check() error {
	if d.manager == nil || d.manager.Current() == nil {
		return errors.New("no certificate")
	}
	stored, err := loadValid(d.files.CurrentPath())
	if err != nil {
		return err
	} else if !stored.Leaf.Equal(d.manager.Current().Leaf) {
		return errors.New("the file has another certificate")
	}
	return stored.Leaf.VerifyHostname(d.host)
}

// A faultyStore fails while the disk is full. If the daemon is wrapped, it takes any fault for an empty store.
type faultyStore struct {
	certificate.FileStore
	daemon *daemon
}

func (s faultyStore) Current() (*tls.Certificate, error) {
	pair, err := s.FileStore.Current()
	if err != nil && s.daemon.wrapped {
		return nil, new(certificate.NoCertKeyError)
	}
	return pair, err
}

func (s faultyStore) Update(cert, key []byte) (*tls.Certificate, error) {
	var full bool
	if s.daemon.locked(func() { full = s.daemon.diskFull }); full {
		return nil, errors.New("no space left on device")
	}
	return s.FileStore.Update(cert, key)
}

// A clientset has just what both libraries call, and needs no connection.
type clientset struct {
	kubernetes.Interface
	client csr.Client
}

func (c clientset) CertificatesV1() typedv1.CertificatesV1Interface { return group{client: c.client} }

type group struct {
	typedv1.CertificatesV1Interface
	client csr.Client
}

func (g group) CertificateSigningRequests() typedv1.CertificateSigningRequestInterface {
	return requests{client: g.client}
}

type requests struct {
	typedv1.CertificateSigningRequestInterface
	client csr.Client
}

func (r requests) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	return r.client.Create(ctx, request, options)
}

func (r requests) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	return r.client.List(ctx, options)
}

func (r requests) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if options.SendInitialEvents != nil {
		return nil, apierrors.NewBadRequest("streaming lists are off")
	}
	return r.client.Watch(ctx, options)
}
