package manager_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

func TestHandshakeVerifiesBothWaysThroughAnIntermediate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Spec = csr.Spec{SignerName: "example.com/mesh", Usages: []certv1.KeyUsage{certv1.UsageServerAuth, certv1.UsageClientAuth}}
		s.set(func(c *fake.Config) { c.Intermediate = true })
		s.start()
		near, far := net.Pipe()
		server := tls.Server(far, &tls.Config{GetCertificate: s.GetCertificate, ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: s.cluster.Roots()})
		client := tls.Client(near, &tls.Config{GetClientCertificate: s.GetClientCertificate, RootCAs: s.cluster.Roots(), ServerName: "a.test"})
		served := make(chan error)
		go func() { served <- server.Handshake() }()
		s.must(errors.Join(client.Handshake(), <-served))
	})
}

func TestWithoutACertificateReadersLearnWhy(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
		defer cancel()
		_, waitErr := s.Wait(ctx)
		_, serveErr := s.GetCertificate(nil)
		for _, err := range []error{waitErr, serveErr} {
			if err == nil || !strings.Contains(err.Error(), "awaiting approval") {
				s.t.Errorf("got %v", err)
			}
		}
		if !errors.Is(waitErr, context.DeadlineExceeded) {
			s.t.Errorf("Wait hides the context's error: %v", waitErr)
		}
		if pair, err := s.GetClientCertificate(nil); err != nil || len(pair.Certificate) > 0 {
			s.t.Errorf("a client must go on without a certificate, but got %v", err)
		}
	})
}

func TestEveryReaderHearsOfAChange(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(manually)
		s.start()
		var readers sync.WaitGroup
		for range 5 {
			changed, statusChanged := s.Changed(), s.StatusChanged()
			readers.Go(func() { <-changed; <-statusChanged })
			readers.Go(func() {
				if pair, err := s.Wait(s.t.Context()); pair == nil {
					s.t.Error(err)
				}
			})
		}
		s.approve()
		readers.Wait()

		changed, statusChanged := s.Changed(), s.StatusChanged()
		s.ask("a.test")
		select {
		case <-changed:
		case <-statusChanged:
		case <-time.After(day):
			return
		}
		s.t.Error("a notice came without a change")
	})
}

func TestReadingTheCertificateDoesNotAllocate(t *testing.T) {
	inScene(t, func(s *scene) {
		s.start()
		if got := testing.AllocsPerRun(100, func() { _, _ = s.GetCertificate(nil) }); got > 0 {
			s.t.Errorf("%v allocations", got)
		}
	})
}

func TestStatusAndLogFollowARequest(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(func(c *fake.Config) { c.Decide, c.SignerDown = nil, true })
		s.start()
		pass(day)
		name := s.cluster.Requests()[0].Name
		s.wantCause(name)
		s.approve()
		if got := s.Status(); got.Request != name || got.Stage != csr.AwaitingSignature || time.Since(got.Since) != day {
			s.t.Errorf("the status is %+v", got)
		}
		s.set(nil)
		pass(day)
		for _, line := range []string{"requesting a certificate", "kubectl certificate approve " + name, "waiting for the signer", "got a new", "is valid"} {
			if got := s.log.Count(line); got != 1 {
				s.t.Errorf("%q was logged %d times", line, got)
			}
		}
		s.Status().Rotations[manager.Missing]++
		if got := s.Status(); got.Rotations[manager.Missing] != 1 || got.Certificate != s.Current().Leaf {
			s.t.Errorf("the status is no snapshot: %+v", got)
		}
	})
}

func TestWaitWrapsTheOutcome(t *testing.T) {
	inScene(t, func(s *scene) {
		s.set(denying)
		s.start()
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		defer cancel()
		_, err := s.Wait(ctx)
		if ended, ok := errors.AsType[*csr.Error](err); !ok || ended.Outcome != csr.Denied || s.Status().Cause != manager.Cause(csr.Denied) {
			s.t.Errorf("got %v, with the cause %q", err, s.Status().Cause)
		}
	})
}
