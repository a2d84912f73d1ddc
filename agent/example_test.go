package agent_test

import (
	"context"
	"log"
	"net/http"
	"os"
	"os/signal"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/node"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// A host joins its cluster, and with that identity keeps a certificate and a CA bundle for its database.
func Example() {
	host, err := agent.New(agent.Config{
		Dir:  "/var/lib/my-agent",
		Node: &agent.Node{Config: node.Config{BootstrapKubeconfig: "/etc/my-agent/bootstrap.kubeconfig"}},
		Certificates: []agent.Certificate{{
			Name:     "db",
			Spec:     csr.Spec{SignerName: "example.com/internal", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}},
			Template: csr.Template{DNSNames: []string{"db.example.com"}},
			Output:   agent.Output{Dir: "/etc/db/tls", Commands: []string{"systemctl reload db"}},
		}},
		Trust: []agent.Trust{{Config: trust.Config{
			Sources: []trust.Source{"configmap:kube-system/ca-bundle/ca.crt"},
			Targets: []trust.Target{"file:/etc/db/tls-ca.crt"},
		}}},
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := host.Run(ctx); err != nil {
		log.Print(err)
	}
}

// A service keeps a certificate and its signer's CAs, and uses both for mutual TLS with its peers.
// Each handshake takes the current ones, through every rotation and every change of CA.
func Example_mutualTLS() {
	credentials := agent.Kubeconfig{Path: "/etc/shop/kubeconfig"}
	host, err := agent.New(agent.Config{
		Dir: "/var/lib/shop",
		Certificates: []agent.Certificate{{
			Name: "shop", Credentials: credentials, Template: csr.Template{DNSNames: []string{"shop.example.com"}},
			Spec: csr.Spec{SignerName: "example.com/internal", Usages: []certv1.KeyUsage{certv1.UsageServerAuth, certv1.UsageClientAuth}},
		}},
		Trust: []agent.Trust{{
			Name: "peers", Credentials: credentials, Config: trust.Config{Sources: []trust.Source{"configmap:certrotor/internal-ca/ca.crt"}},
		}},
	})
	if err != nil {
		log.Fatal(err)
	}
	go func() { log.Print(host.Run(context.Background())) }()

	own, peers := host.Source("shop"), host.Pool("peers")
	http.DefaultClient.Transport = &http.Transport{TLSClientConfig: reload.ClientConfig(own, peers, "")}
	server := &http.Server{Addr: ":8443", TLSConfig: reload.ServerConfig(own, peers)}
	log.Fatal(server.ListenAndServeTLS("", ""))
}
