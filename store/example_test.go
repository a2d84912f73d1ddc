package store_test

import (
	"context"
	"crypto/x509/pkix"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// A manager keeps its certificate in files, and any number of readers look on.
func Example() {
	dir, err := os.MkdirTemp("", "pki")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	config := store.Config{Dir: dir, Prefix: "my-agent"}
	files, err := store.Open(config)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = files.Close() }()
	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: "kubernetes.io/kube-apiserver-client"},
		Template: &csr.Template{Subject: pkix.Name{CommonName: "my-agent"}},
		Client:   fake.New(fake.Config{Decide: fake.ApproveAll}).CSRs(),
		Store:    files,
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

	state, err := store.Read(config)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(filepath.Base(config.CurrentPath()), state.Current.Pair.Leaf.Subject)
	// Output: my-agent-current.pem CN=my-agent
}
