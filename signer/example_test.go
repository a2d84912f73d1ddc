package signer_test

import (
	"context"
	"log"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/signer"
	"github.com/certrotor/certrotor/trust"
)

// In a pod, this gives each node a certificate for its own name, from a CA that renews itself.
func Example() {
	s, err := signer.New(signer.Config{
		Rules:   approver.Custom{SignerName: "example.com/internal", DNSNames: []string{`{node}\.db\.example\.com`}},
		CA:      "secret:pki/internal-ca",
		Publish: []trust.Target{"configmap:pki/internal-ca/ca.crt"},
	})
	if err != nil {
		log.Fatal(err)
	}
	if err := s.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
}
