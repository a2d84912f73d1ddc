package manager_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"
	"net/http"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

// A server keeps its certificate valid, and gains a name while it runs.
func Example() {
	// In a real program: clientset.CertificatesV1().CertificateSigningRequests()
	client := fake.New(fake.Config{Decide: fake.ApproveAll}).CSRs()

	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: "example.com/serving", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}},
		Template: &csr.Template{DNSNames: []string{"api.example.com"}},
		Client:   client,
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = m.Run(ctx) }()

	// Each handshake gets the newest certificate.
	_ = &http.Server{TLSConfig: &tls.Config{GetCertificate: m.GetCertificate}}

	first, err := m.Wait(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(first.Leaf.DNSNames)

	changed := m.Changed()
	if err := m.SetTemplate(csr.Template{DNSNames: []string{"api.example.com", "www.example.com"}}); err != nil {
		log.Fatal(err)
	}
	<-changed
	fmt.Println(m.Current().Leaf.DNSNames)
	// Output:
	// [api.example.com]
	// [api.example.com www.example.com]
}
