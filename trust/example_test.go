package trust_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// Copy the CAs of a file that also holds a key. Run in place of Once keeps the copy current.
func Example() {
	dir, ca := testpki.Must(os.MkdirTemp("", "trust")), testpki.NewCA("company CA")
	defer func() { _ = os.RemoveAll(dir) }()
	from, to := filepath.Join(dir, "ca-and-key.pem"), filepath.Join(dir, "kubelet-ca.crt")
	testfiles.Write(from, ca.Key, ca.Cert)

	syncer, err := trust.New(trust.Config{
		Sources: []trust.Source{trust.Source("file:" + from)},
		Targets: []trust.Target{trust.Target("file:" + to)},
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := syncer.Once(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(names(testfiles.Read(to)))
	// Output: company CA
}

// Serve a mounted Secret, and keep the webhook's caBundle right.
func ExampleWebhook() {
	pod := newPod()
	defer pod.close()

	hook, err := trust.NewWebhook(trust.WebhookConfig{
		Dir:     pod.secretDir,
		Targets: []trust.Target{"validatingwebhook:hooks"},
		Cluster: pod.config, // leave it out in a real pod
	})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = hook.Run(pod.ctx) }()
	server := &http.Server{TLSConfig: reload.ServerConfig(hook, nil)}
	go func() { _ = server.ServeTLS(pod.listener, "", "") }()

	for hook.Ready() != nil {
		time.Sleep(10 * time.Millisecond)
	}
	fmt.Println("the API server accepts a certificate from", pod.call())
	// Output: the API server accepts a certificate from CN=webhook CA
}

// A pod stands in for what surrounds a webhook.
type pod struct {
	cluster
	ctx       context.Context
	secretDir string
	listener  net.Listener
	close     func()
}

func newPod() *pod {
	ctx, cancel := context.WithCancel(context.Background())
	p := &pod{ctx: ctx, secretDir: testpki.Must(os.MkdirTemp("", "secret")), listener: testpki.Must(net.Listen("tcp", "127.0.0.1:0"))}
	p.close = func() { cancel(); _ = p.listener.Close(); _ = os.RemoveAll(p.secretDir) }
	ca := testpki.NewCA("webhook CA")
	testfiles.MountTLS(p.secretDir, ca.Leaf(), ca)
	p.install(hooks, nil)
	return p
}

// call connects as the API server would, and returns the issuer of the certificate.
func (p *pod) call() fmt.Stringer {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(p.bundles(hooks)[0])
	conn := testpki.Must(tls.Dial("tcp", p.listener.Addr().String(), &tls.Config{RootCAs: roots}))
	defer func() { _ = conn.Close() }()
	return conn.ConnectionState().PeerCertificates[0].Issuer
}
