//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/reload"
	"github.com/certrotor/certrotor/trust"
)

// A webhookReplica admits everything, and has a mount of the Secret to itself.
type webhookReplica struct {
	*trust.Webhook
	dir, addr string
	calls     atomic.Int64
}

func (r *webhookReplica) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var review admissionv1.AdmissionReview
	if json.NewDecoder(request.Body).Decode(&review) == nil {
		r.calls.Add(1)
		review.Response, review.Request = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}, nil
		_ = json.NewEncoder(w).Encode(review)
	}
}

func (c trustCluster) startWebhook(ca testpki.Pair) *webhookReplica {
	listener := testpki.Must(net.Listen("tcp", "127.0.0.1:0"))
	r := &webhookReplica{dir: c.t.TempDir(), addr: listener.Addr().String()}
	testfiles.MountTLS(r.dir, ca.Leaf(), ca)
	r.Webhook = testpki.Must(trust.NewWebhook(trust.WebhookConfig{
		Dir: r.dir, Targets: []trust.Target{"validatingwebhook:example"}, Overlap: new(10 * time.Second), Logger: new(testrun.Log).Logger(),
		Cluster: func() (*rest.Config, error) { return clientcmd.BuildConfigFromFlags("", c.kubeconfig) },
	}))
	testrun.Start(c.t, r.Run)
	// With a handshake for each call, no open connection can hide a wrong certificate.
	server := &http.Server{Handler: r, TLSConfig: reload.ServerConfig(r, nil), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.ServeTLS(listener, "", "") }()
	c.t.Cleanup(func() { _ = server.Close() })
	return r
}

func TestWebhookFailsNoAdmissionThroughThreeCASwaps(t *testing.T) {
	c, ca := newTrustCluster(t), testpki.NewCA("ca")
	replicas := map[string]*webhookReplica{"quick": c.startWebhook(ca), "slow": c.startWebhook(ca)}
	manifest := "apiVersion: admissionregistration.k8s.io/v1\nkind: ValidatingWebhookConfiguration\nmetadata: {name: example}\nwebhooks:"
	for name, r := range replicas {
		manifest += `
- name: ` + name + `.example.com
  clientConfig: {url: "https://` + r.addr + `/"}
  failurePolicy: Fail
  timeoutSeconds: 30
  sideEffects: None
  admissionReviewVersions: [v1]
  objectSelector: {matchLabels: {probe: "yes"}}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]`
	}
	c.put(manifest)
	admit := func() error {
		probe := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "probe", Labels: map[string]string{"probe": "yes"}}}
		_, err := c.Admin.CoreV1().ConfigMaps("default").Create(t.Context(), probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	}
	for _, r := range replicas {
		controlplane.Await(t, "the first call", func() bool { return r.Ready() == nil && admit() == nil && r.calls.Load() > 0 })
	}

	admissions := int64(0)
	stop := testrun.Start(t, func(ctx context.Context) error {
		for ; ctx.Err() == nil; admissions++ {
			if err := admit(); err != nil {
				return err
			}
		}
		return nil
	})
	for range 3 {
		ca = testpki.NewCA("ca")
		pair := ca.Leaf()
		// Kubelets do not update their mounts at the same time.
		for _, name := range []string{"quick", "slow"} {
			testfiles.MountTLS(replicas[name].dir, pair, ca)
			controlplane.Await(t, "the new certificate", func() bool { return testpki.Must(replicas[name].GetCertificate(nil)).Leaf.Equal(pair.TLS.Leaf) })
		}
		c.awaitCAs(validatingPath, 2, ca)
	}
	stop()
	if calls := replicas["slow"].calls.Load(); admissions < 100 || calls < admissions {
		t.Errorf("%d admissions and %d calls prove too little", admissions, calls)
	}
	t.Logf("%d admissions, %d patches", admissions, c.patches())
}
