package fake_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/manager"
)

// newManager stands for the code under test.
func newManager(client csr.Client) *manager.Manager {
	m, err := manager.New(manager.Config{
		Spec:     csr.Spec{SignerName: "example.com/serving", Usages: []certv1.KeyUsage{certv1.UsageServerAuth}},
		Template: &csr.Template{DNSNames: []string{"api.example.com"}},
		Client:   client,
		Logger:   slog.New(slog.DiscardHandler),
		// Each look at the clock takes real time, which adds up over a year.
		PollInterval: 24 * time.Hour,
	})
	if err != nil {
		log.Fatal(err)
	}
	return m
}

// The test plays the operator, and approves a request by hand.
func Example() {
	cluster := fake.New(fake.Config{})
	m := newManager(cluster.CSRs())
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = m.Run(ctx) }()

	for changed := m.StatusChanged(); m.Status().Stage == ""; changed = m.StatusChanged() {
		<-changed
	}
	fmt.Println(m.Status().Stage)
	if err := cluster.Approve(m.Status().Request); err != nil {
		log.Fatal(err)
	}
	pair, err := m.Wait(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(pair.Leaf.DNSNames, "from", pair.Leaf.Issuer)
	// Output:
	// awaiting approval
	// [api.example.com] from CN=fake-ca
}

// The documentation of the package has a short form of this test.
func TestAYearOfRotations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const day = 24 * time.Hour
		cluster := fake.New(fake.Config{Decide: fake.ApproveAll, Lifetime: 30 * day})
		m := newManager(cluster.CSRs())
		go func() { _ = m.Run(t.Context()) }()

		for range 365 {
			time.Sleep(day)
			if m.Current() == nil {
				t.Fatal(m.Status())
			}
		}
		// Each certificate serves for 21 to 27 days.
		if got := len(cluster.Requests()); got < 14 || got > 18 {
			t.Errorf("%d requests", got)
		}
	})
}
