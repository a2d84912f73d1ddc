package approver_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net/netip"
	"time"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/fake"
)

func Example() {
	cluster := fake.New(fake.Config{})
	cluster.SetAddresses("node-1", "node-1", "10.0.0.1", "192.0.2.1")

	// With a clientset, pass CertificatesV1().CertificateSigningRequests() and
	// CoreV1().Nodes(), and set Services to CoreV1().Services("default").
	judge, err := approver.New(approver.Config{
		Requests:   cluster.CSRs(),
		Nodes:      cluster.Nodes(),
		Reserved:   []string{"10.96.0.1"},
		AllowCIDRs: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/16")},
		Logger:     slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() { _ = judge.Run(ctx) }()

	for _, ip := range []string{"10.0.0.1", "192.0.2.1"} {
		name := newDraft("node-1", ip).file(cluster) // The node asks for a certificate.
		for len(cluster.Requests()[0].Status.Conditions) == 0 {
			time.Sleep(time.Millisecond)
		}
		verdict := cluster.Requests()[0].Status.Conditions[0]
		fmt.Println(verdict.Type, verdict.Message)
		_ = cluster.Delete(name)
	}
	// Output:
	// Approved certrotor: every name is allowed, and listed by Node "node-1" alone
	// Denied certrotor: 192.0.2.1 is outside the allowed ranges; if the node owns it, add it with --allow-cidr
}
