//go:build e2e

package e2e

import (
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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/certificate"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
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

// BenchmarkFleet gives each library a fresh control plane, and the same kind of clientset.
func BenchmarkFleet(b *testing.B) {
	var seconds, calls, objects [2]float64
	for i, name := range []string{"certrotor", "client-go"} {
		b.Run(name, func(b *testing.B) {
			seconds[i], calls[i], objects[i] = runFleet(b, []starter{startOurs, startPeer}[i])
		})
	}
	b.Run("ratio", func(b *testing.B) {
		compare(b, "s", seconds)
		compare(b, "requests", calls)
		compare(b, "objects", objects)
	})
}

func runFleet(b *testing.B, start starter) (seconds, calls, objects float64) {
	const size, perSecond = 6000, 200
	f := newFleet(b, controlplane.Options{})
	f.approveServing(b)
	var sent atomic.Int64
	config := rest.CopyConfig(f.AdminConfig)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return counting{next, &sent} })
	api := kubernetes.NewForConfigOrDie(config)

	began := time.Now()
	var waiting []holder
	for i := range size {
		time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / perSecond)))
		waiting = append(waiting, start.node(b, api, i))
	}
	for len(waiting) > 0 {
		time.Sleep(50 * time.Millisecond)
		if waiting = slices.DeleteFunc(waiting, func(m holder) bool { return m.Current() != nil }); time.Since(began) > 15*time.Minute {
			b.Fatalf("%d managers have no certificate", len(waiting))
		}
	}
	seconds, calls = time.Since(began).Seconds(), float64(sent.Load())
	return seconds, calls, float64(len(testpki.Must(f.Admin.CertificatesV1().CertificateSigningRequests().List(b.Context(), metav1.ListOptions{})).Items))
}

type counting struct {
	next http.RoundTripper
	sent *atomic.Int64
}

func (c counting) RoundTrip(request *http.Request) (*http.Response, error) {
	c.sent.Add(1)
	return c.next.RoundTrip(request)
}
