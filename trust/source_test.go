package trust_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestABadSourceKeepsItsLastGoodCAsWhileOthersMoveOn(t *testing.T) {
	simulate(t, func(t *testing.T, c *cluster) {
		a, b := testpki.NewCA("a"), ca("b")
		config := c.toHooks("ca")
		config.Sources, config.Overlap = append(config.Sources, "secret:ns/tls/ca.crt"), new(time.Duration(0))
		setSecret := func(data []byte) { c.put("/api/v1/namespaces/ns/secrets/tls", doc{"data": doc{"ca.crt": data}}) }
		c.install(hooks, slices.Concat(a.Cert, b))
		setSecret(b)
		syncer, _ := start(t, config)
		c.expect(t, time.Hour, "a+b")
		wantError(t, syncer.Ready(), "configmap:ns/ca/ca.crt: the ConfigMap does not exist")

		for want, spoil := range map[string]func(){
			"is empty":       func() { c.publish("ca") },
			"no BEGIN CERT":  func() { c.publish("ca", a.Key) },
			"cut short":      func() { c.publish("ca", b, a.Cert[:200]) },
			"no BEGIN line":  func() { c.publish("ca", a.Cert[100:], b) },
			"no key":         func() { c.put(configMaps+"ca", doc{}) },
			"does not exist": func() { c.remove(configMaps + "ca") },
			"in DER":         func() { c.put(configMaps+"ca", doc{"binaryData": doc{"ca.crt": a.TLS.Leaf.Raw}}) },
		} {
			c.publish("ca", a.Cert)
			setSecret(slices.Concat(b, a.Cert))
			c.expect(t, time.Second, "a+b")
			spoil()
			setSecret(ca("c"))
			c.expect(t, time.Second, "a+c")
			wantError(t, syncer.Status().Sources[0].Err, want)
		}
		if status := syncer.Status(); syncer.Ready() != nil || status.CAs != 2 || status.Sources[0].Changes != 1 || status.Sources[0].Failures != 8 {
			t.Errorf("%v: %+v", syncer.Ready(), status)
		}
		time.Sleep(25 * time.Hour)
		wantError(t, syncer.Ready(), "expired")
	})
}

func TestClusterTrustBundlesMergeBySignerInAnyVersion(t *testing.T) {
	for _, version := range []string{"v1", "v1beta1", "v1alpha1"} {
		simulate(t, func(t *testing.T, c *cluster) {
			collection := "/apis/certificates.k8s.io/" + version + "/clustertrustbundles"
			serve := func(served string) {
				c.setIntercept(func(r *http.Request) int {
					if strings.HasSuffix(r.URL.Path, "bundles") && r.URL.Path != served {
						return http.StatusNotFound
					}
					return 0
				})
			}
			put := func(name, signer string, text []byte) {
				c.put(collection+"/"+name, doc{"spec": doc{"signerName": signer, "trustBundle": string(text)}})
			}
			config := c.toHooks("")
			config.Sources[0], config.Overlap = "clustertrustbundle:example.com/ours", new(time.Duration(0))
			c.install(hooks, nil)
			put("1", "example.com/ours", ca("a"))
			put("2", "example.com/ours", ca("b"))
			put("3", "example.com/theirs", ca("x"))
			serve("")
			syncer, _ := start(t, config)
			c.expect(t, time.Minute, "")
			wantError(t, syncer.Ready(), "does not serve ClusterTrustBundles")

			serve(collection)
			c.expect(t, time.Minute, "a+b")
			if c.writes() != 1 {
				t.Error("a part of the list was written")
			}
			c.remove(collection + "/1")
			c.expect(t, time.Second, "b")
			c.remove(collection + "/2")
			c.expect(t, time.Second, "b")
			wantError(t, syncer.Status().Sources[0].Err, "has no ClusterTrustBundle")
		})
	}
}
