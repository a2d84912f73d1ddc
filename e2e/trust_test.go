//go:build e2e

package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	validatingPath = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/example"
	mutatingPath   = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/example"
)

// idleWebhooks has no rules, so nothing calls them.
func idleWebhooks(kind string) string {
	return `
apiVersion: admissionregistration.k8s.io/v1
kind: ` + kind + `WebhookConfiguration
metadata: {name: example, annotations: {owner: helm}}
webhooks:
- {name: z.example.com, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {url: "https://127.0.0.1:1/z"}, timeoutSeconds: 3}
- {name: a.example.com, sideEffects: None, admissionReviewVersions: [v1], clientConfig: {url: "https://127.0.0.1:1/a", caBundle: Cg==}}
`
}

func TestTrustDeploymentKeepsWebhooksRight(t *testing.T) {
	c, a, b := newTrustCluster(t), testpki.NewCA("a"), testpki.NewCA("b")
	addr := controlplane.FreeAddr()
	page := func(path string) string {
		response, err := http.Get("http://" + addr + path)
		if err != nil {
			return ""
		}
		defer func() { _ = response.Body.Close() }()
		return response.Status + "\n" + string(testpki.Must(io.ReadAll(response.Body)))
	}
	c.put(idleWebhooks("Validating"))
	_, before := c.inspect(validatingPath)
	replicas := []*controlplane.Process{c.startPod("--metrics-addr", addr), c.startPod()}
	controlplane.Await(t, "the reason for not being ready", func() bool { return strings.Contains(page("/readyz"), "ConfigMap does not exist") })

	c.putCAs("ConfigMap", trustNamespace, a.Cert)
	c.awaitCAs(validatingPath, 2, a)
	c.put(idleWebhooks("Mutating"))
	c.awaitCAs(mutatingPath, 2, a)
	c.putCAs("ConfigMap", trustNamespace, b.Cert)
	left := time.Now()
	c.awaitCAs(validatingPath, 2, a, b)
	if _, after := c.inspect(validatingPath); after != before {
		t.Errorf("the object changed from\n%s\nto\n%s", before, after)
	}
	c.put(idleWebhooks("Validating"))
	c.awaitCAs(validatingPath, 2, a, b)

	time.Sleep(2 * time.Second)
	steady := c.patches()
	c.StopAPIServer()()
	controlplane.Await(t, "healthy metrics", func() bool {
		text := page("/metrics")
		return strings.Contains(text, `source_healthy{source="configmap:certrotor-trust/ca-bundle/ca.crt"} 1`) &&
			strings.Contains(text, `target_healthy{target="validatingwebhook:example"} 1`) && strings.HasPrefix(page("/readyz"), "200")
	})
	for _, replica := range replicas {
		if code := replica.Terminate(); code != 0 {
			t.Errorf("exit code %d", code)
		}
	}

	// The overlap counts from the time in the bundle, so five seconds of this one remain.
	overlap := time.Since(left) + 5*time.Second
	restarted := time.Now()
	c.startPod("--overlap", overlap.String())
	time.Sleep(2 * time.Second)
	if extra := c.patches() - steady; extra != 0 && time.Since(restarted) < 4*time.Second {
		t.Errorf("%d writes while all was right", extra)
	}
	c.awaitCAs(validatingPath, 2, b)
	c.awaitCAs(mutatingPath, 2, b)
	if time.Since(left) < overlap-time.Second {
		t.Errorf("the old CA went after %v of %v", time.Since(left), overlap)
	}
}

const (
	widgets = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Cluster
  names: {plural: widgets, kind: Widget}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
`
	metricsAPI = `
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.metrics.example.com}
spec: {group: metrics.example.com, version: v1, groupPriorityMinimum: 100, versionPriority: 10}
`
)

func clusterTrustBundleAPI() string {
	switch minor := version.MustParse(controlplane.Version()).Minor(); {
	case minor < 33:
		return "certificates.k8s.io/v1alpha1"
	case minor < 37:
		return "certificates.k8s.io/v1beta1"
	}
	return "certificates.k8s.io/v1"
}

func TestTrustSecretAndClusterTrustBundleToCRDAndAPIService(t *testing.T) {
	api := clusterTrustBundleAPI()
	c := newTrustCluster(t, "--feature-gates=ClusterTrustBundle=true", "--runtime-config="+api+"=true")
	a, b, next := testpki.NewCA("a"), testpki.NewCA("b"), testpki.NewCA("next")
	putBundle := func(signer, name string, ca testpki.Pair) {
		c.put(fmt.Sprintf(`{apiVersion: %[4]s, kind: ClusterTrustBundle, metadata: {name: "example.com:%[1]s:%[2]s"},
			spec: {signerName: example.com/%[1]s, trustBundle: %[3]q}}`, signer, name, ca.Cert, api))
	}
	putBundle("ours", "1", b)
	putBundle("theirs", "1", testpki.NewCA("theirs"))
	c.putCAs("Secret", trustNamespace, a.Key, a.Cert)
	c.put(widgets)
	c.put(metricsAPI)
	args := []string{
		"trust", "--kubeconfig", c.kubeconfig, "--overlap", "3s",
		"--from", "secret:certrotor-trust/ca-bundle/ca.crt", "--from", "clustertrustbundle:example.com/ours",
		"--to", "crd:widgets.example.com", "--to", "apiservice:v1.metrics.example.com",
	}
	refused := func(want string, flags ...string) {
		t.Helper()
		if out, code := run(t, slices.Concat(args, []string{"--once"}, flags)...); code != 1 || !strings.Contains(out, want) {
			t.Errorf("exit code %d, want 1 and %q in:\n%s", code, want, out)
		}
	}
	patch := func(object, spec string) {
		c.Kubectl("patch", object, "--type", "merge", "--patch", `{"spec":`+spec+`}`)
	}
	refused("no conversion webhook")
	refused("APIService is local")
	refused(`cannot get resource "apiservices"`, "--to", "apiservice:v1.apps")
	refused(`cannot list resource "secrets"`, "--from", "secret:certrotor-trust/other/ca.crt")
	patch("crd/widgets.example.com", `{"conversion":{"strategy":"Webhook","webhook":{"conversionReviewVersions":["v1"],"clientConfig":{"url":"https://127.0.0.1:1/"}}}}`)
	patch("apiservice/v1.metrics.example.com", `{"service":{"namespace":"default","name":"absent"},"insecureSkipTLSVerify":true}`)
	refused("insecureSkipTLSVerify")
	patch("apiservice/v1.metrics.example.com", `{"insecureSkipTLSVerify":null}`)

	before := map[string]string{}
	for _, path := range []string{
		"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com",
		"/apis/apiregistration.k8s.io/v1/apiservices/v1.metrics.example.com",
	} {
		_, before[path] = c.inspect(path)
	}
	awaitBoth := func(cas ...testpki.Pair) {
		t.Helper()
		for path, want := range before {
			c.awaitCAs(path, 1, cas...)
			if _, got := c.inspect(path); got != want {
				t.Errorf("the object changed from\n%s\nto\n%s", want, got)
			}
		}
	}
	if out, code := run(t, append(args, "--once")...); code != 0 {
		t.Fatalf("exit code %d:\n%s", code, out)
	}
	awaitBoth(a, b)
	start(t, args...)
	putBundle("ours", "2", next)
	awaitBoth(a, b, next)
	c.Kubectl("delete", "clustertrustbundle", "example.com:ours:1")
	awaitBoth(a, next)
	c.putCAs("Secret", trustNamespace, next.Cert)
	awaitBoth(next)
}

func TestTheTrustJobCanChangeNothingButCABundles(t *testing.T) {
	c := newTrustCluster(t)
	out, err := helm("install", "certrotor", "../deploy", "--kubeconfig", c.AdminKubeconfig, "--set", requiredValues, "--set",
		"trust.jobs.shop.from={configmap:default/ca/ca.crt},trust.jobs.shop.to={validatingwebhook:example,crd:widgets.example.com,apiservice:v1.metrics.example.com}")
	if err != nil {
		t.Fatalf("helm: %v\n%s", err, out)
	}
	c.put(idleWebhooks("Validating"))
	c.put(widgets + `  conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: "https://127.0.0.1:1/"}}}`)
	c.put(strings.Replace(metricsAPI, "spec: {", "spec: {service: {namespace: default, name: absent}, ", 1))
	const crd, api = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com", "/apis/apiregistration.k8s.io/v1/apiservices/v1.metrics.example.com"
	bundle := `"` + base64.StdEncoding.EncodeToString(testpki.NewCA("a").Cert) + `"`
	const elsewhere = `"https://127.0.0.1:2/"`
	for _, kubeconfig := range []string{c.kubeconfig, c.ServiceAccountKubeconfig("default", "certrotor-trust-shop")} {
		client := clientFor(kubeconfig).RESTClient()
		patch := func(object, op, path, value string) error {
			body := fmt.Appendf(nil, `[{"op":%q,"path":%q,"value":%s}]`, op, path, value)
			return client.Patch(types.JSONPatchType).AbsPath(object).Param("dryRun", "All").Body(body).Do(t.Context()).Error()
		}
		controlplane.Await(t, "the policy", func() bool { return patch(validatingPath, "add", "/webhooks/0/clientConfig/url", elsewhere) != nil })
		for _, change := range [][4]string{
			{validatingPath, "add", "/webhooks/1/clientConfig/caBundle", bundle},
			{crd, "add", "/spec/conversion/webhook/clientConfig/caBundle", bundle},
			{api, "add", "/spec/caBundle", bundle},
			{validatingPath, "add", "/webhooks/1/clientConfig/url", elsewhere},
			{validatingPath, "add", "/webhooks/0/rules", `[{"apiGroups":["a"],"apiVersions":["a"],"operations":["CREATE"],"resources":["a"]}]`},
			{validatingPath, "add", "/webhooks/0/failurePolicy", `"Ignore"`},
			{validatingPath, "add", "/webhooks/0/name", `"b.example.com"`},
			{validatingPath, "remove", "/webhooks/0", "null"},
			{validatingPath, "remove", "/webhooks", "null"},
			{validatingPath, "remove", "/metadata/annotations", "null"},
			{validatingPath, "add", "/metadata/ownerReferences", `[{"apiVersion":"v1","kind":"Node","name":"a","uid":"a"}]`},
			{crd, "add", "/spec/conversion/webhook/clientConfig/url", elsewhere},
			{crd, "add", "/spec/conversion", `{"strategy":"None"}`},
			{crd, "add", "/spec/versions/0/served", "false"},
			{api, "add", "/spec/service/name", `"other"`},
			{api, "add", "/spec/insecureSkipTLSVerify", "true"},
		} {
			err := patch(change[0], change[1], change[2], change[3])
			if allowed := change[3] == bundle; allowed && err != nil || !allowed && !strings.Contains(fmt.Sprint(err), "may change only caBundle") {
				t.Errorf("%s: %s %s: %v", kubeconfig, change[1], change[2], err)
			}
		}
	}
}
