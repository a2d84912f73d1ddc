package secret_test

import (
	"context"
	"fmt"
	"log"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientfake "k8s.io/client-go/kubernetes/fake"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store/secret"
)

// A manager keeps its certificate in a Secret, which replicas can share.
func Example() {
	secrets := clientfake.NewClientset().CoreV1().Secrets("shop") // In a real program, your clientset's.
	shared, err := secret.New(secret.Config{Client: secrets, Name: "web-tls"})
	if err != nil {
		log.Fatal(err)
	}
	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: "example.com/internal", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}},
		Template: &csr.Template{DNSNames: []string{"web.shop.svc"}},
		Client:   fake.New(fake.Config{Decide: fake.ApproveAll}).CSRs(),
		Store:    shared,
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = m.Run(ctx) }()
	if _, err := m.Wait(ctx); err != nil {
		log.Fatal(err)
	}
	stored, err := secrets.Get(ctx, "web-tls", metav1.GetOptions{})
	fmt.Println(stored.Type, len(stored.Data["tls.crt"]) > 0, err)
	// Output: kubernetes.io/tls true <nil>
}
