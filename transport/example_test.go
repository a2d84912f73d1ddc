package transport_test

import (
	"context"
	"crypto/x509/pkix"
	"fmt"
	"log"
	"log/slog"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/transport"
)

func Example() {
	// A fake cluster stands in for a real one.
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	server := cluster.Serve(nil)
	defer server.Close()
	base := &rest.Config{Host: "https://localhost", TLSClientConfig: rest.TLSClientConfig{CAData: cluster.CABundle()}, Dial: server.Dial}

	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName},
		Template: &csr.Template{Subject: pkix.Name{CommonName: "my-agent"}},
		Client:   cluster.CSRs(), Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = m.Run(ctx) }()
	if _, err := m.Wait(ctx); err != nil {
		log.Fatal(err)
	}

	// Pass config to a clientset, or to remotecommand or portforward.
	config, err := transport.RESTConfig(m, base)
	if err != nil {
		log.Fatal(err)
	}
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		log.Fatal(err)
	}
	response, err := client.Get(config.Host + "/apis/certificates.k8s.io/v1/certificatesigningrequests")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	fmt.Println(response.Status)
	// Output: 200 OK
}
