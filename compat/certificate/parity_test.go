package certificate_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// An editingStore changes what Update is given, and takes two seconds.
type editingStore struct {
	ownStore
	extra []byte
}

func (s editingStore) Update(cert, key []byte) (*tls.Certificate, error) {
	time.Sleep(2 * time.Second)
	return s.ownStore.Update(append(cert, s.extra...), key)
}

// The figures are those of client-go in the same cases.
func TestAnOddSignerOrStoreCostsNoMoreThanWithClientGo(t *testing.T) {
	signer := func(p *program, edit func(*x509.Certificate)) {
		p.cluster.Configure(fake.Config{Decide: fake.ApproveAll, Edit: edit})
	}
	for name, c := range map[string]struct {
		prepare                   func(*program)
		requests, failures, chain int
	}{
		"a usage is dropped": {func(p *program) {
			p.GetUsages, p.Usages = nil, []certv1.KeyUsage{certv1.UsageDigitalSignature, certv1.UsageServerAuth, certv1.UsageClientAuth}
			signer(p, func(c *x509.Certificate) { c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth} })
		}, 1, 0, 1},
		"a URI is dropped": {func(p *program) {
			p.Template.URIs = []*url.URL{{Scheme: "spiffe", Host: "a", Path: "/b"}}
			signer(p, func(c *x509.Certificate) { c.URIs = nil })
		}, 1, 0, 1},
		"the approver misses the CSR": {func(p *program) {
			p.cluster.Configure(fake.Config{})
			time.AfterFunc(time.Minute, func() { signer(p, nil) })
		}, 2, 1, 1},
		"the store adds a CA": {func(p *program) { p.CertificateStore = editingStore{ownStore{p}, p.cluster.CABundle()} }, 1, 0, 2},
		"the old one expires during Update": {func(p *program) {
			p.stored, p.CertificateStore = testpki.NewCA("old").Leaf(testpki.Valid(-time.Hour, time.Second)), editingStore{ownStore: ownStore{p}}
		}, 1, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newProgram(t, libraries["certrotor"])
				c.prepare(p)
				p.open().Start()
				time.Sleep(40 * time.Minute)
				current, requests := p.Current(), len(p.cluster.Requests())
				p.locked(func() {
					if current == nil || len(current.Certificate) != c.chain || requests != c.requests || p.failures != c.failures {
						t.Errorf("%d CSRs, %d failures, and a certificate: %t", requests, p.failures, current != nil)
					}
				})
			})
		})
	}
}

func TestACustomSignerNeedsUsages(t *testing.T) {
	for name, lib := range libraries {
		p := newProgram(t, lib)
		p.GetUsages = nil
		if _, err := p.newManager(&p.Config); err == nil {
			t.Errorf("%s takes the config", name)
		}
	}
}
