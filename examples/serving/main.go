// Serving answers TLS with a certificate for the addresses of a Service, which
// change. It is written for client-go's manager: only the import differs.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"flag"
	"log"
	"net"
	"net/http"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/compat/certificate" // was "k8s.io/client-go/util/certificate"
)

var signer = certv1.KubeletServingSignerName

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the credentials; the default is the pod's")
	dir := flag.String("dir", "/var/lib/tunnel", "where to keep the certificate")
	addr := flag.String("addr", "127.0.0.1:10263", "where to listen")
	flag.StringVar(&signer, "signer", signer, "the signer to ask")
	flag.Parse()
	log.Fatal(run(context.Background(), *kubeconfig, *dir, *addr))
}

func run(ctx context.Context, kubeconfig, dir, addr string) error {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	api := kubernetes.NewForConfigOrDie(config)
	source := cache.NewListWatchFromClient(api.CoreV1().RESTClient(), "services", "default", fields.OneTermEqualSelector("metadata.name", "tunnel"))
	services := cache.NewSharedInformer(source, new(corev1.Service), 0)
	go services.RunWithContext(ctx)

	files, err := certificate.NewFileStore("tunnel", dir, dir, "", "")
	if err != nil {
		return err
	}
	m, err := certificate.NewManager(&certificate.Config{
		SignerName: signer, GetUsages: certificate.DefaultKubeletServingGetUsages, CertificateStore: files,
		ClientsetFn: func(*tls.Certificate) (kubernetes.Interface, error) { return api, nil },
		GetTemplate: func() *x509.CertificateRequest {
			if found := services.GetStore().List(); len(found) > 0 {
				return template(found[0].(*corev1.Service))
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	m.Start()

	server := &http.Server{Addr: addr, ReadHeaderTimeout: 10 * time.Second, TLSConfig: &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			if current := m.Current(); current != nil {
				return current, nil
			}
			return nil, errors.New("no certificate yet")
		},
	}}
	return server.ListenAndServeTLS("", "")
}

func template(service *corev1.Service) *x509.CertificateRequest {
	t := &x509.CertificateRequest{
		Subject:  pkix.Name{CommonName: "system:node:tunnel", Organization: []string{"system:nodes"}},
		DNSNames: []string{service.Name + "." + service.Namespace + ".svc"},
	}
	for _, address := range service.Spec.ExternalIPs {
		t.IPAddresses = append(t.IPAddresses, net.ParseIP(address))
	}
	return t
}
