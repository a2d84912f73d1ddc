package manager_test

import (
	"crypto/x509/pkix"
	"log/slog"
	"net"
	"net/url"
	"os"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/store"
)

// Release 12587d7 wrote the folder in testdata, on synctest's clock and with these
// configurations. The deadlines and the requests' names are the ones that it reported.
func TestCarriesOnFromTheReleasesFolder(t *testing.T) {
	subject := pkix.Name{CommonName: "system:node:node-1", Organization: []string{"system:nodes"}}
	for prefix, test := range map[string]struct {
		config            manager.Config
		deadline, request string
	}{
		"rotated": {deadline: "2000-09-20T18:58:08Z", config: manager.Config{
			Spec:     csr.Spec{SignerName: certv1.KubeletServingSignerName},
			Template: &csr.Template{Subject: subject, DNSNames: []string{"a.test"}, IPAddresses: []net.IP{net.ParseIP("192.0.2.1"), net.ParseIP("2001:db8::1")}},
		}},
		"renewing": {deadline: "2000-01-01T17:19:11Z", request: "certrotor-node-1-ac5e9b0e9a6b1b7c", config: manager.Config{
			Spec:     csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName, Lifetime: 24 * time.Hour},
			Template: &csr.Template{Subject: subject}, KeyType: csr.RSA2048,
		}},
		"pending": {deadline: "0001-01-01T00:00:00Z", request: "certrotor-b9d187f4e019055e", config: manager.Config{
			Spec:     csr.Spec{SignerName: "example.com/internal", Usages: []certv1.KeyUsage{certv1.UsageServerAuth, certv1.UsageClientAuth}},
			Template: &csr.Template{URIs: []*url.URL{{Scheme: "spiffe", Host: "a.test", Path: "/db"}}, EmailAddresses: []string{"db@a.test"}},
			KeyType:  csr.Ed25519,
		}},
	} {
		synctest.Test(t, func(t *testing.T) {
			dir, cluster := t.TempDir(), fake.New(fake.Config{})
			testpki.Must(0, os.CopyFS(dir, os.DirFS("testdata/12587d7")))
			files := testpki.Must(store.Open(store.Config{Dir: dir, Prefix: prefix}))
			t.Cleanup(func() { _ = files.Close() })
			test.config.Store, test.config.Client, test.config.Logger = files, cluster.CSRs(), slog.New(slog.DiscardHandler)
			m := testpki.Must(manager.New(test.config))
			testrun.Start(t, m.Run)
			time.Sleep(time.Minute)

			var filed string
			for _, request := range cluster.Requests() {
				filed += request.Name
			}
			status := m.Status()
			if deadline := status.RotateAt.UTC().Format(time.RFC3339); deadline != test.deadline || filed != test.request || status.Damage != nil {
				t.Errorf("%s: the deadline is %s, the requests are %q, and the damage is %v", prefix, deadline, filed, status.Damage)
			}
		})
	}
}
