// Ipsec keeps a node's certificate for IPsec tunnels in files. Its approver
// compares the usages with a fixed set, so they are asked for exactly.
package main

import (
	"context"
	"crypto/x509/pkix"
	"flag"
	"fmt"
	"log"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

func main() {
	node := flag.String("node", "", "the name of this Node")
	kubeconfig := flag.String("kubeconfig", "", "the credentials; the default is the pod's")
	dir := flag.String("dir", "/var/run/ipsec", "where to keep the certificate")
	flag.Parse()
	log.Fatal(run(context.Background(), *node, *kubeconfig, store.Config{Dir: *dir, Prefix: "ipsec"}))
}

func run(ctx context.Context, node, kubeconfig string, folder store.Config) error {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	files, err := store.Open(folder)
	if err != nil {
		return err
	}
	m, err := manager.New(manager.Config{
		Spec: csr.Spec{
			SignerName: "example.com/ipsec", NamePrefix: node + "-ipsec-",
			Usages: []certv1.KeyUsage{certv1.UsageIPsecTunnel}, ExactUsages: true,
		},
		Template: &csr.Template{Subject: pkix.Name{CommonName: node, Organization: []string{"example.com"}}, DNSNames: []string{node}},
		KeyType:  csr.RSA2048,
		Store:    files,
		Client:   kubernetes.NewForConfigOrDie(config).CertificatesV1().CertificateSigningRequests(),
	})
	if err != nil {
		return err
	}
	go func() { _ = m.Run(ctx) }()

	for {
		changed := m.Changed()
		if m.Current() != nil {
			fmt.Println("tell the IPsec daemon to load", folder.CurrentPath())
		}
		<-changed
	}
}
