// Peer is the yardstick for the benchmarks: an agent that takes certrotor's
// flags, built on client-go's certificate manager and file store as the kubelet is.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/certificate"
)

type peer struct {
	name, dir, bootstrap, serve string
}

func main() {
	var p peer
	flag.StringVar(&p.name, "node-name", "", "the Node")
	flag.StringVar(&p.dir, "cert-dir", "", "the store's folder")
	flag.StringVar(&p.bootstrap, "bootstrap-kubeconfig", "", "the first credentials")
	flag.StringVar(&p.serve, "serve", "", "where to serve TLS")
	flag.String("kubeconfig", "", "ignored")
	check(flag.CommandLine.Parse(os.Args[2:])) // after "agent"

	api := p.join()
	node := p.watchNode(api)
	serving := p.start("kubelet-server", certificate.Config{
		SignerName: certv1.KubeletServingSignerName, GetUsages: certificate.DefaultKubeletServingGetUsages,
		GetTemplate: func() *x509.CertificateRequest { return p.template(node().Status.Addresses) },
		ClientsetFn: func(*tls.Certificate) (kubernetes.Interface, error) { return api, nil },
	})
	listener, err := tls.Listen("tcp", p.serve, &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return serving.Current(), nil },
	})
	check(err)
	check(http.Serve(listener, nil))
}

// join returns a clientset with the node's own certificate.
func (p peer) join() kubernetes.Interface {
	token, err := clientcmd.BuildConfigFromFlags("", p.bootstrap)
	check(err)
	token.ContentType, token.QPS, token.Burst = runtime.ContentTypeProtobuf, 50, 100
	own := rest.AnonymousClientConfig(token)
	own.CertFile = p.dir + "/kubelet-client-current.pem"
	own.KeyFile = own.CertFile
	client := p.start("kubelet-client", certificate.Config{
		SignerName: certv1.KubeAPIServerClientKubeletSignerName, GetUsages: certificate.DefaultKubeletClientGetUsages, Template: p.template(nil),
		ClientsetFn: func(current *tls.Certificate) (kubernetes.Interface, error) {
			if current != nil {
				return kubernetes.NewForConfig(own)
			}
			return kubernetes.NewForConfig(token)
		},
	})
	await(func() bool { return client.Current() != nil })
	return kubernetes.NewForConfigOrDie(own)
}

func (p peer) watchNode(api kubernetes.Interface) func() *corev1.Node {
	source := cache.NewListWatchFromClient(api.CoreV1().RESTClient(), "nodes", "", fields.OneTermEqualSelector("metadata.name", p.name))
	informer := cache.NewSharedInformer(source, new(corev1.Node), 0)
	go informer.RunWithContext(context.Background())
	await(func() bool { return len(informer.GetStore().List()) > 0 })
	return func() *corev1.Node { return informer.GetStore().List()[0].(*corev1.Node) }
}

func (p peer) start(prefix string, config certificate.Config) certificate.Manager {
	var err error
	config.CertificateStore, err = certificate.NewFileStore(prefix, p.dir, p.dir, "", "")
	check(err)
	manager, err := certificate.NewManager(&config)
	check(err)
	manager.Start()
	return manager
}

func (p peer) template(addresses []corev1.NodeAddress) *x509.CertificateRequest {
	template := &x509.CertificateRequest{Subject: pkix.Name{CommonName: "system:node:" + p.name, Organization: []string{"system:nodes"}}}
	for _, entry := range addresses {
		if entry.Type == corev1.NodeInternalIP {
			template.IPAddresses = append(template.IPAddresses, net.ParseIP(entry.Address))
		} else {
			template.DNSNames = append(template.DNSNames, entry.Address)
		}
	}
	return template
}

// await polls often, so that the wiring adds next to nothing to the peer's times.
func await(done func() bool) {
	for !done() {
		time.Sleep(time.Millisecond)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
