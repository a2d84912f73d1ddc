package agent_test

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/certrotor/certrotor/agent"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/store"
	"github.com/certrotor/certrotor/trust"
)

func TestAnIntermediateThatExpiresFirstEndsTheCertificate(t *testing.T) {
	for remains, health := range map[time.Duration]inspect.Health{10 * time.Hour: inspect.Valid, -time.Second: inspect.Invalid} {
		h, intermediate := newHost(t, fake.Config{}), testpki.NewCA("root").Intermediate("short", testpki.Valid(-time.Hour, remains))
		leaf, end := intermediate.Leaf(), intermediate.TLS.Leaf.NotAfter
		files := store.Config{Dir: h.path("pki"), Prefix: "db"}
		testfiles.Write(files.CurrentPath(), leaf.Cert, intermediate.Cert, leaf.Key)

		loose := filepath.Join(t.TempDir(), "chain.pem")
		testfiles.Write(loose, leaf.Cert, intermediate.Cert)
		for _, finding := range []inspect.Finding{testpki.Must(inspect.Path(files.Dir, time.Now()))[0], testpki.Must(inspect.Path(loose, time.Now()))[0]} {
			if c := finding.Certificate; finding.Health != health || !c.NotAfter.Equal(end) || c.RotateAt.After(end) || !c.LeafNotAfter.Equal(leaf.TLS.Leaf.NotAfter) {
				t.Errorf("with %v left, status is %s: %+v", remains, finding.Health, c)
			}
		}

		db := serving("db")
		db.Credentials = kubeconfig(h.path("bootstrap"))
		h.Agent = testpki.Must(agent.New(agent.Config{Dir: files.Dir, Certificates: []agent.Certificate{db}, Logger: h.log.Logger()}))
		t.Cleanup(h.Close)
		if ready, valid := h.Ready() == nil, h.gauge("certificate_valid", "db") == 1; ready != (remains > 0) || valid != ready {
			t.Errorf("with %v left, ready is %v and valid is %v", remains, ready, valid)
		}
		if got := h.gauge("certificate_expiry_timestamp_seconds", "db"); got != float64(end.Unix()) {
			t.Errorf("the expiry metric is %v, want %v", got, end.Unix())
		}
	}
}

func TestOnceDeliversTheChainThatTheFollowedBundleCompletes(t *testing.T) {
	h := newHost(t, fake.Config{Decide: fake.ApproveAll})
	root := testpki.NewCA("root")
	intermediate := root.Intermediate("intermediate")
	leaf := intermediate.Leaf(func(c *x509.Certificate) {
		c.DNSNames, c.IPAddresses, c.Subject = []string{"db.test"}, nil, pkix.Name{}
	})
	testfiles.Write(h.path("pki/db-current.pem"), leaf.Cert, leaf.Key)
	db := serving("db")
	db.Output = agent.Output{Dir: h.path("out"), Commands: []string{"echo ran >>" + h.path("hook")}}
	config := h.config(db)
	config.Node.CAFrom = []trust.Source{trust.Source("file:" + h.path("bundle"))}
	for runs, bundle := range [][]byte{root.Cert, slices.Concat(root.Cert, intermediate.Cert)} {
		testfiles.Write(h.path("bundle"), h.cluster.CABundle(), bundle)
		if err := h.once(t.Context(), config); err != nil {
			t.Fatal(err)
		}
		chain := testpki.Must(pemfile.Load(h.path("out/tls.crt"))).Certificates
		if ran := bytes.Count(testfiles.Read(h.path("hook")), []byte("ran")); len(chain) != runs+1 || !chain[0].Equal(leaf.TLS.Leaf) || ran != runs+1 {
			t.Errorf("run %d left %d certificates, after %d hooks", runs+1, len(chain), ran)
		}
	}
}
