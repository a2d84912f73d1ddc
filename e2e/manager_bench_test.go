//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"log/slog"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/certificate"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

// A holder is either library's manager.
type holder interface{ Current() *tls.Certificate }

// A starter runs a manager with a memory store, for one node's serving certificate.
type starter func(b *testing.B, api kubernetes.Interface, subject pkix.Name, host string) holder

func startOurs(b *testing.B, api kubernetes.Interface, subject pkix.Name, host string) holder {
	m := testpki.Must(manager.New(manager.Config{
		Spec: csr.Spec{SignerName: servingSigner}, Template: &csr.Template{Subject: subject, DNSNames: []string{host}},
		Client: api.CertificatesV1().CertificateSigningRequests(), Logger: slog.New(slog.DiscardHandler),
	}))
	testrun.Start(b, m.Run)
	return m
}

func startPeer(b *testing.B, api kubernetes.Interface, subject pkix.Name, host string) holder {
	m := testpki.Must(certificate.NewManager(&certificate.Config{
		SignerName: servingSigner, GetUsages: certificate.DefaultKubeletServingGetUsages, CertificateStore: peerMemory{},
		Template:    &x509.CertificateRequest{Subject: subject, DNSNames: []string{host}},
		ClientsetFn: func(*tls.Certificate) (kubernetes.Interface, error) { return api, nil },
		Ctx:         new(klog.NewContext(b.Context(), logr.FromSlogHandler(slog.DiscardHandler))),
	}))
	m.Start()
	b.Cleanup(m.Stop)
	return m
}

// peerMemory keeps nothing, because client-go's manager holds what Update returns.
type peerMemory struct{}

func (peerMemory) Current() (*tls.Certificate, error) { return nil, new(certificate.NoCertKeyError) }

func (peerMemory) Update(cert, key []byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(cert, key)
	return &pair, err
}

func (start starter) node(b *testing.B, api kubernetes.Interface, number int) holder {
	name := fmt.Sprint("node-", number)
	return start(b, api, pkix.Name{CommonName: "system:node:" + name, Organization: []string{"system:nodes"}}, name)
}

// BenchmarkRead calls Current through an interface on every core at once.
func BenchmarkRead(b *testing.B) {
	const reads = 20_000_000
	f := newFleet(b, controlplane.Options{})
	f.approveServing(b)
	var times [2]float64
	for i, start := range []starter{startOurs, startPeer} {
		m := start.node(b, f.Admin, i)
		controlplane.Await(b, "a certificate", func() bool { return m.Current() != nil })
		times[i] = 1e6 / reads / float64(runtime.GOMAXPROCS(0)) * milliseconds(func() {
			var readers sync.WaitGroup
			for range runtime.GOMAXPROCS(0) {
				readers.Go(func() {
					for range reads {
						if m.Current() == nil {
							panic("the certificate is gone")
						}
					}
				})
			}
			readers.Wait()
		})
		if i == 0 {
			b.ReportMetric(testing.AllocsPerRun(1000, func() { m.Current() }), "certrotor-allocations")
		}
	}
	compare(b, "ns", times)
}

// A fleetCost has the time for the whole fleet, and the rest for each certificate.
type fleetCost struct{ seconds, apiServerMilliseconds, requests, objects float64 }

// BenchmarkFleet gives each library a fresh control plane, and the same kind of clientset.
func BenchmarkFleet(b *testing.B) {
	for _, arrivals := range []struct {
		name string
		gap  time.Duration
	}{{"200-a-second", 5 * time.Millisecond}, {"all-at-once", 0}} {
		b.Run(arrivals.name, func(b *testing.B) {
			var ours, theirs, floor fleetCost
			b.Run("certrotor", func(b *testing.B) { ours = runFleet(b, arrivals.gap, func(fleet) starter { return startOurs }) })
			b.Run("client-go", func(b *testing.B) { theirs = runFleet(b, arrivals.gap, func(fleet) starter { return startPeer }) })
			b.Run("create-only", func(b *testing.B) {
				floor = runFleet(b, arrivals.gap, func(f fleet) starter { return createOnly(b, f) })
			})
			b.Run("ratio", func(b *testing.B) {
				compare(b, "s", [2]float64{ours.seconds, theirs.seconds})
				compare(b, "apiserver-cpu-ms", [2]float64{ours.apiServerMilliseconds, theirs.apiServerMilliseconds})
				compare(b, "requests", [2]float64{ours.requests, theirs.requests})
				compare(b, "objects", [2]float64{ours.objects, theirs.objects})
				b.ReportMetric(floor.seconds, "create-only-s")
				b.ReportMetric(floor.apiServerMilliseconds, "create-only-apiserver-cpu-ms")
			})
		})
	}
}

// createOnly makes the fewest requests that a client can: a create for each node, and one watch for them all.
func createOnly(b *testing.B, f fleet) starter {
	var signed sync.Map
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{API: f.Admin.CertificatesV1().CertificateSigningRequests()}
	testrun.Start(b, func(ctx context.Context) error {
		for event, err := range stream.Events(ctx) {
			if err == nil && event.Kind == listwatch.Put && len(event.Object.Status.Certificate) > 0 {
				signed.Store(event.Object.Name, new(tls.Certificate))
			}
		}
		return nil
	})
	return func(b *testing.B, api kubernetes.Interface, subject pkix.Name, host string) holder {
		go func() {
			request := &certv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: host}, Spec: certv1.CertificateSigningRequestSpec{
				SignerName: servingSigner, Usages: []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth},
				Request: testpki.Must(cert.MakeCSR(testpki.NewKey(), &subject, []string{host}, nil)),
			}}
			for wait := time.Duration(0); wallclock.Sleep(b.Context(), wait); wait = time.Second {
				_, err := api.CertificatesV1().CertificateSigningRequests().Create(b.Context(), request, metav1.CreateOptions{})
				if err == nil || apierrors.IsAlreadyExists(err) {
					return
				}
			}
		}()
		return currentFunc(func() *tls.Certificate {
			found, _ := signed.Load(host)
			pair, _ := found.(*tls.Certificate)
			return pair
		})
	}
}

type currentFunc func() *tls.Certificate

func (f currentFunc) Current() *tls.Certificate { return f() }

func runFleet(b *testing.B, gap time.Duration, library func(fleet) starter) fleetCost {
	const size = 6000
	f := newFleet(b, controlplane.Options{})
	f.approveServing(b)
	var sent atomic.Int64
	config := rest.CopyConfig(f.AdminConfig)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return counting{next, &sent} })
	api, start := kubernetes.NewForConfigOrDie(config), library(f)

	began, cpu := time.Now(), f.APIServerCPU()
	var waiting []holder
	for i := range size {
		time.Sleep(time.Until(began.Add(time.Duration(i) * gap)))
		waiting = append(waiting, start.node(b, api, i))
	}
	for len(waiting) > 0 {
		time.Sleep(50 * time.Millisecond)
		waiting = slices.DeleteFunc(waiting, func(m holder) bool { return m.Current() != nil })
		if time.Since(began) > 15*time.Minute {
			b.Fatalf("%d managers have no certificate", len(waiting))
		}
	}
	cost := fleetCost{seconds: time.Since(began).Seconds(), apiServerMilliseconds: (f.APIServerCPU() - cpu).Seconds() * 1000 / size, requests: float64(sent.Load()) / size}
	cost.objects = float64(len(testpki.Must(f.Admin.CertificatesV1().CertificateSigningRequests().List(b.Context(), metav1.ListOptions{})).Items)) / size
	return cost
}

type counting struct {
	next http.RoundTripper
	sent *atomic.Int64
}

func (c counting) RoundTrip(request *http.Request) (*http.Response, error) {
	c.sent.Add(1)
	return c.next.RoundTrip(request)
}
