package certificate_test

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"log"
	"os"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/certrotor/certrotor/compat/certificate" // was "k8s.io/client-go/util/certificate"
	"github.com/certrotor/certrotor/fake"
)

// This is written for client-go's manager. Only the import differs.
func Example() {
	server := fake.New(fake.Config{Decide: fake.ApproveAll}).Serve(nil) // In place of a cluster.
	defer server.Close()
	dir, _ := os.MkdirTemp("", "pki")
	defer func() { _ = os.RemoveAll(dir) }()

	files, err := certificate.NewFileStore("client", dir, dir, "", "")
	if err != nil {
		log.Fatal(err)
	}
	m, err := certificate.NewManager(&certificate.Config{
		ClientsetFn: func(*tls.Certificate) (kubernetes.Interface, error) {
			return kubernetes.NewForConfig(server.RESTConfig())
		},
		SignerName: certv1.KubeAPIServerClientSignerName, Usages: []certv1.KeyUsage{certv1.UsageClientAuth},
		Template: &x509.CertificateRequest{Subject: pkix.Name{CommonName: "backup"}}, CertificateStore: files,
	})
	if err != nil {
		log.Fatal(err)
	}
	m.Start()
	defer m.Stop()
	for m.Current() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	fmt.Println(m.Current().Leaf.Subject)
	// Output: CN=backup
}
