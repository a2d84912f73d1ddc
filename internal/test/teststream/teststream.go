// Package teststream has the two ends of exec and port-forward, for tests: client-go's
// real clients, and a server that tells each of them which certificate it presented.
package teststream

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/gorilla/websocket"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/httpstream"      //nolint:staticcheck // Its successor is not in client-go v0.34.
	"k8s.io/apimachinery/pkg/util/httpstream/spdy" //nolint:staticcheck // The same.
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/tools/remotecommand"
	spdytransport "k8s.io/client-go/transport/spdy"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// Serve answers each line of a stream with the serial number of the client's
// certificate, or "none". Any other request gets that once.
func Serve(t testing.TB, pair *tls.Certificate) *httptest.Server {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		who := "none"
		if chain := r.TLS.PeerCertificates; len(chain) > 0 {
			who = chain[0].SerialNumber.String()
		}
		who = strings.TrimSpace(who+" "+r.Header.Get("Authorization")) + "\n"
		switch {
		case websocket.IsWebSocketUpgrade(r):
			serveWebSocket(w, r, who)
		case httpstream.IsUpgradeRequest(r):
			w.Header().Set(httpstream.HeaderProtocolVersion, r.Header.Get(httpstream.HeaderProtocolVersion))
			<-spdy.NewResponseUpgrader().UpgradeResponse(w, r, answerStreams(who)).CloseChan()
		default:
			_, _ = io.WriteString(w, who)
		}
	}))
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*pair}, ClientAuth: tls.RequestClientCert, NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func serveWebSocket(w http.ResponseWriter, r *http.Request, who string) {
	conn := testpki.Must((&websocket.Upgrader{Subprotocols: websocket.Subprotocols(r)}).Upgrade(w, r, nil))
	defer func() { _ = conn.Close() }()
	if r.URL.Path == "/portforward" {
		tunnel := portforward.NewTunnelingConnection("server", conn)
		<-testpki.Must(spdy.NewServerConnection(tunnel, answerStreams(who))).CloseChan()
		return
	}
	const stdin, stdout = 0, "\x01"
	for {
		_, message, err := conn.ReadMessage()
		if err != nil || message[0] != stdin || conn.WriteMessage(websocket.BinaryMessage, []byte(stdout+who)) != nil {
			return
		}
	}
}

func answerStreams(who string) httpstream.NewStreamHandler {
	out := make(chan io.Writer, 1)
	return func(stream httpstream.Stream, replySent <-chan struct{}) error {
		kind := stream.Headers().Get(corev1.StreamType)
		go func() {
			<-replySent
			if kind == corev1.StreamTypeStdout || kind == corev1.StreamTypeData {
				out <- stream
			}
			if kind == corev1.StreamTypeStdin || kind == corev1.StreamTypeData {
				for lines, to := bufio.NewScanner(stream), <-out; lines.Scan(); {
					_, _ = io.WriteString(to, who)
				}
			}
		}()
		return nil
	}
}

// A Session is an open stream. Each call sends a line, and returns the answer or the error.
type Session func() string

func session(in io.Writer, out io.Reader) Session {
	answers := bufio.NewReader(out)
	return func() string {
		_, _ = io.WriteString(in, "who\n")
		answer, err := answers.ReadString('\n')
		if err != nil {
			return err.Error()
		}
		return strings.TrimSpace(answer)
	}
}

// Clients builds each of client-go's streaming clients once. A function opens a Session with its client.
func Clients(t testing.TB, config *rest.Config) map[string]func() Session {
	execURL, forwardURL := testpki.Must(url.Parse(config.Host+"/exec")), testpki.Must(url.Parse(config.Host+"/portforward"))
	roundTripper, upgrader, err := spdytransport.RoundTripperFor(config)
	if err != nil {
		t.Fatal(err)
	}
	return map[string]func() Session{
		"exec over WebSocket":         exec(t, testpki.Must(remotecommand.NewWebSocketExecutor(config, http.MethodGet, execURL.String()))),
		"exec over SPDY":              exec(t, testpki.Must(remotecommand.NewSPDYExecutor(config, http.MethodPost, execURL))),
		"port-forward over WebSocket": forward(t, testpki.Must(portforward.NewSPDYOverWebsocketDialer(forwardURL, config))),
		"port-forward over SPDY":      forward(t, spdytransport.NewDialer(upgrader, &http.Client{Transport: roundTripper}, http.MethodPost, forwardURL)),
	}
}

func exec(t testing.TB, executor remotecommand.Executor) func() Session {
	return func() Session {
		stdin, in := io.Pipe()
		out, stdout := io.Pipe()
		go func() {
			err := executor.StreamWithContext(t.Context(), remotecommand.StreamOptions{Stdin: stdin, Stdout: stdout})
			_, _ = stdin.Close(), stdout.CloseWithError(err)
		}()
		return session(in, out)
	}
}

func forward(t testing.TB, dialer httpstream.Dialer) func() Session {
	return func() Session {
		ready, failed := make(chan struct{}), make(chan error, 1)
		forwarder := testpki.Must(portforward.NewOnAddresses(dialer, []string{"127.0.0.1"}, []string{":80"}, t.Context().Done(), ready, io.Discard, io.Discard))
		go func() { failed <- forwarder.ForwardPorts() }()
		select {
		case err := <-failed:
			return err.Error
		case <-ready:
		}
		conn := testpki.Must(net.Dial("tcp", fmt.Sprint("127.0.0.1:", testpki.Must(forwarder.GetPorts())[0].Local)))
		context.AfterFunc(t.Context(), func() { _ = conn.Close() })
		return session(conn, conn)
	}
}
