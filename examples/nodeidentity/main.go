// Nodeidentity gives a daemon an identity of its own on each node, as network
// plugins have. It asks a custom signer with the kubelet's credentials, and from
// then on calls the API and renews as network-agent:NODE.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509/pkix"
	"flag"
	"fmt"
	"log"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/transport"
)

func main() {
	node := flag.String("node", "", "the name of this Node")
	kubeconfig := flag.String("kubeconfig", "/etc/kubernetes/kubelet.conf", "the kubelet's kubeconfig")
	dir := flag.String("dir", "/var/lib/network-agent", "where to keep the certificate")
	flag.Parse()
	log.Fatal(run(context.Background(), *node, *kubeconfig, *dir))
}

func run(ctx context.Context, node, kubeconfig, dir string) error {
	asKubelet, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	files, err := store.Open(store.Config{Dir: dir, Prefix: "network-agent"})
	if err != nil {
		return err
	}
	var api *kubernetes.Clientset
	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: "example.com/network", Usages: []certv1.KeyUsage{certv1.UsageClientAuth}, Lifetime: 24 * time.Hour},
		Template: &csr.Template{Subject: pkix.Name{CommonName: "network-agent:" + node, Organization: []string{"network-agents"}}},
		Store:    files,
		ClientFor: func(current *tls.Certificate) (csr.Client, error) {
			if current != nil {
				return api.CertificatesV1().CertificateSigningRequests(), nil
			}
			kubelet, err := kubernetes.NewForConfig(asKubelet)
			if err != nil {
				return nil, err
			}
			return kubelet.CertificatesV1().CertificateSigningRequests(), nil
		},
	})
	if err != nil {
		return err
	}
	asAgent, err := transport.RESTConfig(m, asKubelet)
	if err != nil {
		return err
	}
	api = kubernetes.NewForConfigOrDie(asAgent)
	go func() { _ = m.Run(ctx) }()

	if _, err := m.Wait(ctx); err != nil {
		return err
	}
	for ; ; time.Sleep(time.Second) {
		review, err := api.AuthenticationV1().SelfSubjectReviews().Create(ctx, new(authenticationv1.SelfSubjectReview), metav1.CreateOptions{})
		if err != nil {
			return err
		}
		fmt.Println("calling the API as", review.Status.UserInfo.Username)
	}
}
