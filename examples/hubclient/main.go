// Hubclient is a managed cluster's agent. It asks a hub cluster for a client
// certificate with a labelled request, and keeps it in a Secret of its own
// cluster. Any number of replicas make one request between them.
package main

import (
	"context"
	"crypto/x509/pkix"
	"flag"
	"fmt"
	"log"

	authenticationv1 "k8s.io/api/authentication/v1"
	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store/secret"
	"github.com/certrotor/certrotor/transport"
)

var signer = certv1.KubeAPIServerClientSignerName

func main() {
	cluster := flag.String("cluster", "", "this cluster's name on the hub")
	hub := flag.String("hub-kubeconfig", "", "credentials that may file a request on the hub")
	local := flag.String("kubeconfig", "", "the credentials for this cluster; the default is the pod's")
	namespace := flag.String("namespace", "default", "where to keep the Secret")
	flag.StringVar(&signer, "signer", signer, "a signer whose CA the hub accepts for clients")
	flag.Parse()
	log.Fatal(run(context.Background(), *cluster, *hub, *local, *namespace))
}

func run(ctx context.Context, cluster, hubKubeconfig, localKubeconfig, namespace string) error {
	hub, err := clientcmd.BuildConfigFromFlags("", hubKubeconfig)
	if err != nil {
		return err
	}
	local, err := clientcmd.BuildConfigFromFlags("", localKubeconfig)
	if err != nil {
		return err
	}
	shared, err := secret.New(secret.Config{Client: kubernetes.NewForConfigOrDie(local).CoreV1().Secrets(namespace), Name: "hub-client"})
	if err != nil {
		return err
	}
	m, err := manager.New(manager.Config{
		Spec: csr.Spec{
			SignerName: signer, Usages: []certv1.KeyUsage{certv1.UsageClientAuth}, NamePrefix: cluster + "-",
			Labels: map[string]string{"example.com/cluster-name": cluster},
		},
		Template: &csr.Template{Subject: pkix.Name{CommonName: "cluster:" + cluster, Organization: []string{"managed-clusters"}}},
		Store:    shared,
		Client:   kubernetes.NewForConfigOrDie(hub).CertificatesV1().CertificateSigningRequests(),
	})
	if err != nil {
		return err
	}
	asCluster, err := transport.RESTConfig(m, hub)
	if err != nil {
		return err
	}
	api := kubernetes.NewForConfigOrDie(asCluster)
	go func() { _ = m.Run(ctx) }()

	for {
		changed := m.Changed()
		if current := m.Current(); current != nil {
			review, err := api.AuthenticationV1().SelfSubjectReviews().Create(ctx, new(authenticationv1.SelfSubjectReview), metav1.CreateOptions{})
			if err != nil {
				return err
			}
			fmt.Println("the hub knows certificate", current.Leaf.SerialNumber, "as", review.Status.UserInfo.Username)
		}
		<-changed
	}
}
