package csr_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
)

func Example() {
	// In a real program: clientset.CertificatesV1().CertificateSigningRequests()
	client := fake.New(fake.Config{Decide: fake.ApproveAll}).CSRs()

	key, err := csr.P256.Generate()
	if err != nil {
		log.Fatal(err)
	}
	request, err := csr.New(key,
		csr.Spec{SignerName: "example.com/serving", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}, Lifetime: time.Hour},
		csr.Template{DNSNames: []string{"api.example.com"}})
	if err != nil {
		log.Fatal(err)
	}
	pair, err := request.Obtain(context.Background(), client, func(stage csr.Stage) { fmt.Println(stage) })
	if ended, ok := errors.AsType[*csr.Error](err); ok {
		log.Fatalf("the request is over: %s", ended.Outcome)
	} else if err != nil {
		log.Fatalf("worth another try: %v", err)
	}
	fmt.Println(pair.Leaf.DNSNames, pair.Leaf.NotAfter.Sub(pair.Leaf.NotBefore).Round(time.Minute))
	// Output:
	// awaiting approval
	// approved, awaiting the signer
	// [api.example.com] 1h0m0s
}
