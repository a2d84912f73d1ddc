//go:build e2e

package e2e

import (
	"crypto/x509/pkix"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
)

// A rateLimit is a gateway with a token bucket. It answers what it does not admit with 429 and Retry-After: 1.
type rateLimit struct {
	next             http.Handler
	perSecond, burst float64

	mu             sync.Mutex
	tokens         float64
	filled         time.Time
	sent, admitted float64
}

func (l *rateLimit) admit() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tokens, l.filled = min(l.burst, l.tokens+time.Since(l.filled).Seconds()*l.perSecond), time.Now()
	if l.sent++; l.tokens < 1 {
		return false
	}
	l.tokens--
	l.admitted++
	return true
}

func (l *rateLimit) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if l.admit() {
		l.next.ServeHTTP(w, r)
		return
	}
	w.Header().Set("Retry-After", "1")
	w.WriteHeader(http.StatusTooManyRequests)
}

// serve returns the URL of a gateway that reaches f as its administrator.
func (l *rateLimit) serve(t testing.TB, f fleet) string {
	proxy := httputil.NewSingleHostReverseProxy(testpki.Must(url.Parse(f.AdminConfig.Host)))
	proxy.Transport, proxy.ErrorLog = testpki.Must(rest.TransportFor(f.AdminConfig)), slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	l.next = proxy
	gateway := httptest.NewServer(l)
	t.Cleanup(gateway.Close)
	return gateway.URL
}

func TestHostsAddWaitsForARateLimit(t *testing.T) {
	const size = 20
	f, dir := newFleet(t, controlplane.Options{}), t.TempDir()
	f.Kubectl("apply", "--kustomize", "../deploy/hosts")
	var known []byte
	for i := range size {
		known = fmt.Appendf(known, "host-%d %s", i, ssh.MarshalAuthorizedKey(testpki.Must(ssh.NewPublicKey(testpki.NewKey().Public()))))
	}
	server := (&rateLimit{perSecond: 4, burst: 4}).serve(t, f)
	keys, config := filepath.Join(dir, "known_hosts"), filepath.Join(dir, "kubeconfig")
	testfiles.Write(keys, known)
	testfiles.Write(config, testpki.Must(kubeconfig.Encode(&clientcmdapi.Cluster{Server: server}, new(clientcmdapi.AuthInfo))))
	out, code := run(t, "hosts", "add", keys, "--kubeconfig", config)
	if code != 0 || strings.Count(out, "is pinned") != size || strings.Count(out, "warning") != 1 || !strings.Contains(out, "(429); waiting") {
		t.Errorf("exit code %d:\n%s", code, out)
	}
}

// A drain is how one library's backlog has fared.
type drain struct{ issued, seconds, useful, used, sent float64 }

// BenchmarkRateLimit starts both libraries' backlogs at once, each behind a limit of its own.
// A certificate needs two requests, a create and a watch, so that many count as useful.
func BenchmarkRateLimit(b *testing.B) {
	const size, perSecond, longest = 120, 4, 90 * time.Second
	f := newFleet(b, controlplane.Options{})
	f.approveServing(b)
	var drains [2]drain
	var draining sync.WaitGroup
	for i, library := range []func(*rest.Config) starter{agentsClient, func(*rest.Config) starter { return startPeer }} {
		limit := &rateLimit{perSecond: perSecond, burst: perSecond}
		config := &rest.Config{Host: limit.serve(b, f), QPS: -1}
		began, api, start := time.Now(), kubernetes.NewForConfigOrDie(config), library(config)
		var waiting []holder
		for number := range size {
			waiting = append(waiting, start.node(b, api, i*size+number))
		}
		draining.Go(func() {
			for len(waiting) > 0 && time.Since(began) < longest {
				time.Sleep(50 * time.Millisecond)
				waiting = slices.DeleteFunc(waiting, func(m holder) bool { return m.Current() != nil })
			}
			limit.mu.Lock()
			defer limit.mu.Unlock()
			issued, seconds := float64(size-len(waiting)), time.Since(began).Seconds()
			drains[i] = drain{issued, seconds, 2 * issued / limit.admitted, limit.admitted / (limit.burst + perSecond*seconds), limit.sent}
		})
	}
	draining.Wait()
	b.ReportMetric(0, "ns/op")
	for i, name := range []string{"certrotor", "client-go"} {
		d := drains[i]
		for unit, figure := range map[string]float64{"issued": d.issued, "s": d.seconds, "useful": d.useful, "rate-used": d.used, "sent": d.sent} {
			b.ReportMetric(figure, name+"-"+unit)
		}
	}
}

// agentsClient starts managers with the agent's own client. A clientset would repeat each 429 by itself.
func agentsClient(config *rest.Config) starter {
	client := kube.CSRs().On(testpki.Must(kube.Connect(config)), "")
	return func(b *testing.B, _ kubernetes.Interface, subject pkix.Name, host string) holder {
		m := testpki.Must(manager.New(manager.Config{
			Spec: csr.Spec{SignerName: servingSigner}, Template: &csr.Template{Subject: subject, DNSNames: []string{host}},
			Client: client, Logger: slog.New(slog.DiscardHandler),
		}))
		testrun.Start(b, m.Run)
		return m
	}
}
