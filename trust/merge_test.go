package trust_test

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

func expiredCA() []byte {
	return testpki.NewCA("expired", testpki.Valid(-2*time.Hour, -time.Hour)).Cert
}

func TestARootThatGoRefusesIsNamedAndTheOthersArrive(t *testing.T) {
	var log testrun.Log
	config, from, to := fileToFile(t)
	config.Logger = log.Logger()
	a, syncer := ca("a"), newSyncer(config)
	testfiles.Write(from, testpki.OddRoot("odd"), a)
	for range 2 {
		if err := syncer.Once(t.Context()); err != nil || !bytes.Equal(testfiles.Read(to), a) || log.Count("CN=odd") != 1 {
			t.Errorf("%v, %d reports, and the target holds:\n%s", err, log.Count("CN=odd"), testfiles.Read(to))
		}
	}
}

func TestExpiredCAsAloneReplaceNothing(t *testing.T) {
	config, from, to := fileToFile(t)
	testfiles.Write(from, expiredCA())
	testfiles.Write(to, ca("good"))
	wantError(t, newSyncer(config).Once(t.Context()), "every CA has expired")
	if got := names(testfiles.Read(to)); got != "good" {
		t.Errorf("the target holds %s", got)
	}
}

func TestASourceThatHasRunOutHoldsUpNoOtherButAGoodOneIsKept(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		config := c.toHooks("old")
		config.Sources, config.Overlap = append(config.Sources, "configmap:ns/new/ca.crt"), new(time.Duration(0))
		c.install(hooks, nil)
		c.publish("old", expiredCA())
		c.publish("new", ca("a"))
		syncer, _ := start(t, config)
		c.expect(t, time.Second, "a+expired")
		c.publish("old", ca("b"))
		c.expect(t, time.Second, "a+b")
		c.publish("old", expiredCA())
		c.expect(t, time.Second, "a+b")
		wantError(t, syncer.Status().Sources[0].Err, "every CA has expired")
	})
}

func TestAMergedBundleOverTheLimitIsNotWritten(t *testing.T) {
	large := func(c *x509.Certificate) {
		c.ExtraExtensions = []pkix.Extension{{Id: []int{2, 999}, Value: make([]byte, 2<<20)}}
	}
	config, from, to := fileToFile(t)
	config.Sources = append(config.Sources, config.Sources[0]+"2")
	testfiles.Write(from, testpki.NewCA("a", large).Cert)
	testfiles.Write(from+"2", testpki.NewCA("b", large).Cert)
	syncer := newSyncer(config)
	wantError(t, syncer.Once(t.Context()), "larger than the limit of 4 MiB")
	if testfiles.Read(to) != nil {
		t.Error("it was written")
	}
	testfiles.Write(from+"2", ca("b"))
	if err := syncer.Once(t.Context()); err != nil || names(testfiles.Read(to)) != "a+b" {
		t.Errorf("once it fits: %v", err)
	}
}

func TestASyncerWithoutTargetsHandsOutEachBundle(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		config := c.toHooks("ca")
		config.Targets = nil
		syncer, _ := start(t, config)
		synctest.Wait()
		if syncer.Bundle() != nil {
			t.Error("there is a bundle without a source")
		}
		for _, next := range []testpki.Pair{testpki.NewCA("a"), testpki.NewCA("b")} {
			changed := syncer.Changed()
			c.publish("ca", next.Key, next.Cert)
			<-changed
			if !bytes.Equal(syncer.Bundle(), next.Cert) {
				t.Errorf("got:\n%s", syncer.Bundle())
			}
		}
	})
}

func TestTheConfigMapThatKeepsRetiredCAsGetsAWarning(t *testing.T) {
	var log testrun.Log
	newSyncer(trust.Config{Cluster: new(cluster).config, Logger: log.Logger(), Sources: []trust.Source{
		"configmap:kube-system/extension-apiserver-authentication/client-ca-file", "configmap:kube-system/kube-root-ca.crt/ca.crt",
	}})
	if log.Count("keeps a retired CA") != 1 {
		t.Errorf("%d warnings", log.Count("keeps a retired CA"))
	}
}

func TestAnOutsideWebhookKeepsTheSystemsRoots(t *testing.T) {
	at := func(host string, bundle []byte) doc {
		return doc{"clientConfig": doc{"url": "https://" + host + "/", "caBundle": bundle}}
	}
	service, placeholder := doc{"clientConfig": doc{}}, []byte("\n")
	for _, test := range []struct {
		webhooks      []doc
		want, warning string
	}{
		{[]doc{service, at("vendor.test", nil)}, "a ", "leaving a webhook alone"},
		{[]doc{at("vendor.test", nil), at("ours.test", placeholder), at("ours.test:8443", nil)}, " a a", "leaving a webhook alone"},
		{[]doc{at("ours.test", nil), at("ours.test", nil)}, "a a", "filling the empty caBundle"},
		{[]doc{at("one.test", nil), at("other.test", nil)}, " ", "cannot keep the target right"},
	} {
		simulate(t, func(t *testing.T, c *cluster) {
			var log testrun.Log
			config := c.toHooks("ca")
			config.Logger = log.Logger()
			c.publish("ca", ca("a"))
			c.put(hooks, doc{"webhooks": test.webhooks})
			start(t, config)
			c.expect(t, time.Hour, test.want)
			if log.Count(test.warning) != 1 {
				t.Errorf("%q was logged %d times", test.warning, log.Count(test.warning))
			}
		})
	}
}

func TestAKilledWritersTemporaryFileGoes(t *testing.T) {
	config, from, to := fileToFile(t)
	folder, name := filepath.Split(to)
	testfiles.Write(from, ca("a"))
	testfiles.Write(to, testfiles.Read(from))
	testfiles.Write(folder + "." + name + ".certrotor-tmp-KILLED")
	testfiles.Write(folder + ".other.certrotor-tmp-BUSY")
	testpki.Must(0, newSyncer(config).Once(t.Context()))
	if left := testpki.Must(filepath.Glob(folder + "*")); !slices.Equal(left, []string{folder + ".other.certrotor-tmp-BUSY", to}) {
		t.Errorf("the folder holds %q", left)
	}
}
