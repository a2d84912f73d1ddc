package signer

import (
	"crypto/x509"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/trust"
)

const day = 24 * time.Hour

func issue(ca *signingCA, name string, lifetime time.Duration) ([]*x509.Certificate, error) {
	i := new(issuer)
	i.state.Store(&issuerState{ca: ca})
	text, err := i.Issue(&x509.Certificate{DNSNames: []string{name}, PublicKey: testpki.NewKey().Public(), ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}, lifetime)
	contents, _ := pemfile.ParseBundle(text)
	return contents.Certificates, err
}

// settle takes every step that is due.
func settle(secret *corev1.Secret, longest time.Duration, isPublished bool) (steps []string, ca *signingCA) {
	for {
		step := testpki.Must(renewal{name: "a.test/b", lifetime: DefaultCALifetime, longest: longest, now: time.Now(), isPublished: isPublished}.advance(secret))
		if step == "" {
			return steps, testpki.Must(parseCA(secret.Data[certKey], secret.Data[keyKey], secret.Data[bundleKey]))
		}
		steps = append(steps, step)
	}
}

func TestEachCertificateIsTrustedForAllItsLifeThroughThreeCAs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var secret corev1.Secret
		var leaves []*x509.Certificate
		var bundles [][]*x509.Certificate
		var all []string
		for days := 0; days < 6*365; days += 10 {
			// A lifetime that was in force until just before the switch still counts.
			longest := map[bool]time.Duration{true: 90 * day, false: DefaultMaxLifetime}[days < 910]
			steps, ca := settle(&secret, longest, true)
			leaf := testpki.Must(issue(ca, "a.test", longest))[0]
			all, bundles = append(all, steps...), append(bundles, ca.bundle)
			leaves = slices.DeleteFunc(append(leaves, leaf), func(c *x509.Certificate) bool { return !time.Now().Before(c.NotAfter) })
			// A peer's bundle may be 100 days old.
			for _, bundle := range [][]*x509.Certificate{ca.bundle, bundles[max(0, len(bundles)-11)]} {
				for _, leaf := range leaves {
					if _, err := leaf.Verify(x509.VerifyOptions{Roots: chain.Pool(bundle)}); err != nil {
						t.Fatalf("on day %d, after %q: %v", days, all, err)
					}
				}
			}
			if time.Until(leaf.NotAfter) < longest-time.Second || chain.NearsItsEnd(ca.Cert) || len(ca.bundle) > 2 || !isOwn(secret.Data) {
				t.Fatalf("on day %d the CA ends at %v, in a bundle of %d", days, ca.Cert.NotAfter, len(ca.bundle))
			}
			time.Sleep(10 * day)
		}
		if got := strings.Count(fmt.Sprint(all), "retired"); got != 2 {
			t.Errorf("the steps were %q", all)
		}
	})
}

func TestTheNextCASignsOnlyOnceItIsPublishedOrTheLastHasExpired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var secret corev1.Secret
		_, first := settle(&secret, day, false)
		for _, pause := range []time.Duration{800 * day, 290 * day} {
			time.Sleep(pause)
			if _, ca := settle(&secret, day, false); !ca.Cert.Equal(first.Cert) || len(ca.bundle) != 2 {
				t.Fatal("the next CA is missing, or signs though nobody has it")
			}
		}
		time.Sleep(10 * 365 * day)
		if steps, ca := settle(&secret, day, false); time.Until(ca.Cert.NotAfter) < 365*day || len(ca.bundle) != 1 {
			t.Errorf("after ten years off, %q gave a CA until %v", steps, ca.Cert.NotAfter)
		}
	})
}

func TestAGivenIntermediate(t *testing.T) {
	root := testpki.NewCA("root", testpki.Valid(-time.Hour, time.Hour))
	given := root.Intermediate("given", func(c *x509.Certificate) { c.PermittedDNSDomains = []string{"a.test"} })
	for path, files := range map[string]map[string][]byte{
		"all.pem": {"all.pem": slices.Concat(root.Cert, given.Key, given.Cert)},
		"ca.crt":  {"ca.crt": slices.Concat(given.Cert, root.Cert), "ca.key": given.Key},
		".":       {"tls.crt": given.Cert, "tls.key": given.Key, "ca.crt": root.Cert},
	} {
		dir := t.TempDir()
		for name, data := range files {
			testfiles.Write(filepath.Join(dir, name), data)
		}
		ca := testpki.Must(readCA(filepath.Join(dir, path)))
		certs := testpki.Must(issue(ca, "a.test", day))
		if len(certs) != 2 || !certs[1].Equal(given.TLS.Leaf) || certs[0].NotAfter.After(root.TLS.Leaf.NotAfter) || string(pemfile.EncodeBundle(ca.bundle)) != string(root.Cert) {
			t.Errorf("%s: a chain of %d until %v, and a bundle of %d", path, len(certs), certs[0].NotAfter, len(ca.bundle))
		}
		if _, err := issue(ca, "b.test", day); !errors.Is(err, approver.ErrConstrained) {
			t.Errorf("%s: a name outside the constraints gave %v", path, err)
		}
	}
	barren := testpki.NewCA("barren", func(c *x509.Certificate) { c.MaxPathLenZero = true })
	if below := barren.Intermediate("below"); !errors.As(second(parseCA(below.Cert, below.Key, barren.Cert)), new(unusable)) {
		t.Error("an intermediate was taken that its root forbids")
	}
	if leaf := root.Leaf(); !errors.As(second(parseCA(leaf.Cert, leaf.Key, nil)), new(unusable)) {
		t.Error("a leaf was taken as a CA")
	}
}

func second(_ *signingCA, err error) error { return err }

func TestTheBundleIsNeverPublishedOverTheCA(t *testing.T) {
	dir := t.TempDir()
	testfiles.Write(dir+"/ca.crt", nil)
	t.Chdir(dir)
	for ca, target := range map[string]string{"file:ca.crt": "file:" + dir + "/ca.crt", "file:.": "file:" + dir + "/tls.crt", "secret:a/b": "Secret:a/b/tls.crt"} {
		if _, err := newSource(Config{CA: ca, Publish: []trust.Target{trust.Target(target)}}, nil, nil); !strings.Contains(fmt.Sprint(err), "where the CA is kept") {
			t.Errorf("%s and %s gave %v", ca, target, err)
		}
	}
}
