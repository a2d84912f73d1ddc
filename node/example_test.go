package node_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/node"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()

	// A fake cluster stands in for a real one. With a real one, leave Dial out.
	cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
	cluster.SetAddresses("node-1", "node-1.example.com", "192.0.2.7")
	server := cluster.Serve(nil)
	defer server.Close()
	bootstrap := filepath.Join(dir, "bootstrap.kubeconfig")
	if err := os.WriteFile(bootstrap, server.BootstrapKubeconfig(), 0o600); err != nil {
		log.Fatal(err)
	}

	n, err := node.New(node.Config{
		Name: "node-1", Dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig"), BootstrapKubeconfig: bootstrap,
		Dial: server.Dial, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- n.Run(ctx) }()
	if err := n.Wait(ctx); err != nil {
		log.Fatal(err)
	}

	// Pass n.RESTConfig() to a clientset, and n.Serving().GetCertificate to a tls.Config.
	serving := n.Serving().Current().Leaf
	fmt.Println(n.Client().Current().Leaf.Subject)
	fmt.Println(serving.DNSNames, serving.IPAddresses)
	stop()
	fmt.Println(<-stopped)
	// Output:
	// CN=system:node:node-1,O=system:nodes
	// [node-1.example.com] [192.0.2.7]
	// <nil>
}
