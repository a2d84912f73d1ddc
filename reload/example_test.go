package reload_test

import (
	"context"
	"log"
	"net/http"

	"github.com/certrotor/certrotor/reload"
)

// Serve a mounted Secret, and require a client certificate from its CA.
func Example() {
	keys, err := reload.NewKeyPair(reload.KeyPairConfig{CertFile: "/tls/tls.crt", KeyFile: "/tls/tls.key"})
	if err != nil {
		log.Fatal(err)
	}
	cas, err := reload.NewPool(reload.PoolConfig{File: "/tls/ca.crt"})
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	go func() { _ = keys.Run(ctx) }()
	go func() { _ = cas.Run(ctx) }()

	server := &http.Server{Addr: ":8443", TLSConfig: reload.ServerConfig(keys, cas)}
	log.Fatal(server.ListenAndServeTLS("", ""))
}

// Call a server whose CA may change.
func ExampleClientConfig() {
	cas, err := reload.NewPool(reload.PoolConfig{File: "/tls/ca.crt"})
	if err != nil {
		log.Fatal(err)
	}
	go func() { _ = cas.Run(context.Background()) }()

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: reload.ClientConfig(nil, cas, ""), ForceAttemptHTTP2: true}}
	response, err := client.Get("https://db.example.com:8443/")
	if err != nil {
		log.Fatal(err)
	}
	_ = response.Body.Close()
}
