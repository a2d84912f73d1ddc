package tpm_test

import (
	"log"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/keys/tpm"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// The manager makes each key in the TPM, and the store keeps the TPM's encrypted copy.
func Example() {
	device := tpm.Device{Path: "/dev/tpmrm0"}
	files, err := store.Open(store.Config{Dir: "/var/lib/my-agent", Prefix: "client", Keys: device})
	if err != nil {
		log.Fatal(err)
	}
	m, err := manager.New(manager.Config{Spec: csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName}, Store: files, Keys: device})
	if err != nil {
		log.Fatal(err)
	}
	log.Print(m.Status())
}
