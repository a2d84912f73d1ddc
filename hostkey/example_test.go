package hostkey_test

import (
	"context"
	"crypto/x509/pkix"
	"fmt"
	"log"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
)

// A host adds a proof to its CSR, and an approver verifies it.
func Example() {
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	hostKey, _ := csr.Ed25519.Generate() // In a real program: hostkey.LoadOrCreate(path)
	tlsKey, _ := csr.P256.Generate()
	request, err := csr.New(tlsKey, csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName},
		csr.Template{Subject: pkix.Name{CommonName: "system:node:worker-1", Organization: []string{"system:nodes"}}})
	if err != nil {
		log.Fatal(err)
	}
	prover := hostkey.Prover{Key: hostKey, Cluster: func(context.Context) (string, error) { return cluster.ID(), nil }}
	if _, err := request.Obtain(context.Background(), prover.Wrap(cluster.CSRs()), nil); err != nil {
		log.Fatal(err)
	}
	proof, err := hostkey.Verify(cluster.Requests()[0])
	fmt.Println(proof.Key.Type(), proof.Cluster == cluster.ID(), err)
	// Output: ssh-ed25519 true <nil>
}
