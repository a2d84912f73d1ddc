package approver_test

import (
	"context"
	"log"
	"net/netip"
	"os"
	"os/signal"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/approver"
)

// This runs in a pod, with the roles in deploy/approver and deploy/hosts.
func Example() {
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	config.QPS = -1 // The approver paces itself.
	client := kubernetes.NewForConfigOrDie(config)
	core := client.CoreV1()

	judge, err := approver.New(approver.Config{
		Requests:   client.CertificatesV1().CertificateSigningRequests(),
		Nodes:      core.Nodes(),
		Services:   core.Services("default"),
		Ping:       func(ctx context.Context) error { return core.RESTClient().Get().AbsPath("/version").Do(ctx).Error() },
		AllowCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")},

		// Leave this out to decide serving requests alone.
		Hosts: &approver.Hosts{
			Pins:        core.ConfigMaps(approver.HostsNamespace),
			Revocations: core.Secrets(approver.HostsNamespace),
			Namespaces:  core.Namespaces(),
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := judge.Run(ctx); err != nil {
		log.Print(err)
	}
}
