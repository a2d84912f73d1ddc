package fake

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
)

// A Server is a Cluster's API over HTTPS, for code that starts from a
// kubeconfig. It knows users by client certificate or bootstrap token. Each may
// create, get, list and watch requests, and a node may read and annotate its own Node.
type Server struct {
	cluster  *Cluster
	listener net.Listener
	http     *http.Server
	stopped  sync.WaitGroup
	tokens   sync.Map // from each accepted token to its caller
}

// Serve answers on listener, which should be on loopback, until [Server.Close].
// With a nil listener it needs no socket, and is reached through [Server.Dial] alone.
func (c *Cluster) Serve(listener net.Listener) *Server {
	if listener == nil {
		listener = newPipeListener()
	}
	s := &Server{cluster: c, listener: listener}
	pair := func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.cas.Load().signing.apiServer, nil }
	s.http = &http.Server{
		Handler:   s.routes(),
		ErrorLog:  slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		TLSConfig: &tls.Config{GetCertificate: pair, ClientAuth: tls.RequestClientCert},
	}
	s.stopped.Go(func() { _ = s.http.ServeTLS(listener, "", "") })
	return s
}

// Close stops the Server and breaks its connections.
func (s *Server) Close() {
	_ = s.http.Close()
	s.stopped.Wait()
}

// Dial connects to the Server, whatever the address. It fits rest.Config.Dial.
func (s *Server) Dial(ctx context.Context, _, _ string) (net.Conn, error) {
	if pipes, ok := s.listener.(*pipeListener); ok {
		return pipes.dial(ctx)
	}
	return new(net.Dialer).DialContext(ctx, s.listener.Addr().Network(), s.listener.Addr().String())
}

// BootstrapKubeconfig returns a kubeconfig with a new bootstrap token.
func (s *Server) BootstrapKubeconfig() []byte {
	random := strings.ToLower(rand.Text())
	return s.kubeconfig(random[:6]+"."+random[6:22], caller{"system:bootstrap:" + random[:6], []string{"system:bootstrappers"}})
}

// AdminKubeconfig returns a kubeconfig with a new token that may also read and patch every Node.
func (s *Server) AdminKubeconfig() []byte { return s.kubeconfig(rand.Text(), caller{name: admin}) }

func (s *Server) kubeconfig(token string, user caller) []byte {
	s.tokens.Store(token, user)
	return fmt.Appendf(nil, `apiVersion: v1
kind: Config
clusters:
- name: fake
  cluster: {server: "https://%s", certificate-authority-data: %s}
users:
- name: bootstrap
  user: {token: %q}
contexts:
- name: fake
  context: {cluster: fake, user: bootstrap}
current-context: fake
`, s.listener.Addr(), base64.StdEncoding.EncodeToString(s.cluster.CABundle()), token)
}

// RevokeTokens makes every token so far answer 401.
func (s *Server) RevokeTokens() { s.tokens.Clear() }

const pipeHost = "fake.invalid"

// A pipeListener accepts in-memory connections.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPipeListener() *pipeListener {
	return &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *pipeListener) dial(ctx context.Context) (net.Conn, error) {
	client, server := bufferedPipe()
	select {
	case l.conns <- server:
		return client, nil
	case <-l.closed:
	case <-ctx.Done():
	}
	_, _ = client.Close(), server.Close()
	return nil, &net.OpError{Op: "dial", Net: "pipe", Addr: l.Addr(), Err: cmp.Or[error](ctx.Err(), syscall.ECONNREFUSED)}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Net: "pipe", Name: pipeHost + ":443"} }

// bufferedPipe is a net.Pipe on which both ends can write at once, as TLS and
// HTTP/2 do. On a bare net.Pipe each would wait for the other to read.
func bufferedPipe() (a, b net.Conn) {
	a, nearA := net.Pipe()
	b, nearB := net.Pipe()
	relay(nearA, nearB)
	relay(nearB, nearA)
	return a, b
}

func relay(from, to net.Conn) {
	chunks := make(chan []byte, 1024)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 16<<10)
		for {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			chunks <- bytes.Clone(buffer[:n])
		}
	}()
	go func() {
		for chunk := range chunks {
			_, _ = to.Write(chunk)
		}
		_ = to.Close()
	}()
}
