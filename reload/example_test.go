package reload_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/reload"
)

// A server and a client authenticate each other with a mounted Secret.
func Example() {
	dir := mountSecret()
	defer func() { _ = os.RemoveAll(dir) }()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	keys, err := reload.NewKeyPair(reload.KeyPairConfig{CertFile: filepath.Join(dir, "tls.crt"), KeyFile: filepath.Join(dir, "tls.key")})
	if err != nil {
		log.Fatal(err)
	}
	cas, err := reload.NewPool(reload.PoolConfig{File: filepath.Join(dir, "ca.crt")})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = keys.Run(ctx) }()
	go func() { _ = cas.Run(ctx) }()

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{TLSConfig: reload.ServerConfig(keys, cas), Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println("a call from", r.TLS.PeerCertificates[0].Subject)
	})}
	go func() { _ = server.ServeTLS(listener, "", "") }()
	defer func() { _ = server.Close() }()

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: reload.ClientConfig(keys, cas, "127.0.0.1")}}
	response, err := client.Get("https://" + listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	_ = response.Body.Close()
	// Output: a call from CN=leaf
}

func mountSecret() (dir string) {
	dir, ca := testpki.Must(os.MkdirTemp("", "secret")), testpki.NewCA("ca")
	testfiles.MountTLS(dir, ca.Leaf(), ca)
	return dir
}
