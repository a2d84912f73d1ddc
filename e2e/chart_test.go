//go:build e2e

package e2e

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const (
	requiredValues = "image.repository=certrotor,image.tag=latest,approver.allowCIDRs={10.0.0.0/16}"
	trustJob       = "trust.jobs.shop.from={configmap:default/ca/ca.crt,clustertrustbundle:example.com/ca},trust.jobs.shop.to={crd:widgets.example.com}"
)

func helm(args ...string) (output string, err error) {
	out, err := exec.Command(cmp.Or(os.Getenv("HELM"), "helm"), args...).CombinedOutput()
	return string(out), err
}

// render returns the chart's objects, by "KIND NAME".
func render(t *testing.T, namespace, values string) map[string]json.RawMessage {
	t.Helper()
	out, err := helm("template", "certrotor", "../deploy", "--namespace", namespace, "--set", requiredValues, "--set", values)
	if err != nil {
		t.Fatalf("helm: %v\n%s", err, out)
	}
	objects := map[string]json.RawMessage{}
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(out)); ; {
		var object json.RawMessage
		if err := decoder.Decode(&object); errors.Is(err, io.EOF) {
			return objects
		}
		head := decode[metav1.PartialObjectMetadata](object)
		objects[head.Kind+" "+head.Name] = object
	}
}

func decode[T any](data []byte) (object T) {
	testpki.Must(0, yaml.Unmarshal(data, &object))
	return object
}

// The chart includes the bases' other objects as they stand.
func TestChartAndBasesRunTheSamePods(t *testing.T) {
	for base, component := range map[string]string{"approver": "approver", "trust": "trust-shop"} {
		want := decode[appsv1.Deployment](testfiles.Read("../deploy/" + base + "/deployment.yaml"))
		rendered := render(t, want.Namespace, trustJob)["Deployment certrotor-"+component]
		got := decode[appsv1.Deployment]([]byte(strings.ReplaceAll(string(rendered), component, base)))
		// A base takes the site's flags from a ConfigMap, and the chart puts them among the arguments.
		container := &got.Spec.Template.Spec.Containers[0]
		container.EnvFrom = want.Spec.Template.Spec.Containers[0].EnvFrom
		container.Args = slices.DeleteFunc(container.Args, func(arg string) bool {
			flag, _, _ := strings.Cut(arg, "=")
			return slices.Contains([]string{"--allow-cidr", "--allow-dns", "--from", "--to"}, flag)
		})
		if !equality.Semantic.DeepEqual(got, want) {
			t.Errorf("the chart has\n%s\nand deploy/%s has\n%s", testpki.Must(json.Marshal(got)), base, testpki.Must(json.Marshal(want)))
		}
	}
}

func TestPrivilegedPodsRunOnTheControlPlaneUnlessOtherNodesAreRequired(t *testing.T) {
	const preferred = "approver.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution[0].weight=1"
	for values, want := range map[string]bool{"approver.replicas=2": true, preferred: true, "approver.nodeSelector.pool=system": false} {
		pod := decode[appsv1.Deployment](render(t, "default", values)["Deployment certrotor-approver"]).Spec.Template.Spec
		if got := pod.Affinity != nil && strings.Contains(pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.String(), "control-plane"); got != want {
			t.Errorf("with %s, the affinity is %v", values, pod.Affinity)
		}
	}
}

func TestChartNamesAMistake(t *testing.T) {
	for values, want := range map[string]string{
		"image.tag=":                                      "image.tag or image.digest",
		"approver.allowCIDRs=null":                        "approver.allowCIDRs",
		"approver.allowCIDRs={10.0.0.1}":                  "/approver/allowCIDRs/0",
		"approver.replica=3":                              "replica",
		"hostKeys.firstUse=true":                          "needs hostKeys.enabled",
		"hostKeys.enabled=true,approver.enabled=false":    "needs approver.enabled",
		"trust.jobs.a.from={secret:a/b/c}":                "missing property 'to'",
		trustJob + ",trust.jobs.shop.from={file:/ca.crt}": "/trust/jobs/shop/from/0",
	} {
		if out, err := helm("template", "../deploy", "--set", requiredValues, "--set", values); err == nil || !strings.Contains(out, want) {
			t.Errorf("with %s, helm ended with %v and did not say %q:\n%.300s", values, err, want, out)
		}
	}
}

func TestChartHasEveryAlertAndDashboard(t *testing.T) {
	objects := render(t, "monitoring", "alerts.enabled=true,dashboard.enabled=true")
	rules := filepath.Join(t.TempDir(), "rules.yaml")
	testfiles.Write(rules, decode[struct{ Spec json.RawMessage }](objects["PrometheusRule certrotor"]).Spec)
	if out, err := exec.Command("promtool", "check", "rules", rules).CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
	alerts := 0
	for _, file := range testpki.Must(filepath.Glob("../deploy/prometheus/*.yaml")) {
		alerts += strings.Count(string(testfiles.Read(file)), "- alert:")
	}
	if got := strings.Count(string(testfiles.Read(rules)), `"alert":`); got != alerts || got == 0 {
		t.Errorf("the chart has %d of %d alerts", got, alerts)
	}
	dashboards := decode[struct{ Data map[string]string }](objects["ConfigMap certrotor-dashboard"]).Data
	files := testpki.Must(filepath.Glob("../deploy/grafana/*.json"))
	for _, file := range files {
		if strings.TrimSpace(dashboards[filepath.Base(file)]) != strings.TrimSpace(string(testfiles.Read(file))) {
			t.Errorf("the chart lacks %s, and has %q", file, slices.Collect(maps.Keys(dashboards)))
		}
	}
	if len(files) == 0 {
		t.Error("there is no dashboard")
	}
}

func TestPinsAndRevocationsOutlastTheChart(t *testing.T) {
	c := controlplane.Start(t, controlplane.Options{})
	release := func(args ...string) {
		t.Helper()
		if out, err := helm(append(args, "--kubeconfig", c.AdminKubeconfig, "--namespace", "elsewhere")...); err != nil {
			t.Fatalf("helm %s: %v\n%s", args[0], err, out)
		}
	}
	hosts := func(args ...string) string {
		t.Helper()
		out, code := run(t, slices.Concat([]string{"hosts"}, args, []string{"--kubeconfig", c.AdminKubeconfig})...)
		if code != 0 {
			t.Fatalf("hosts %s: exit code %d\n%s", args[0], code, out)
		}
		return out
	}
	install := []string{"upgrade", "--install", "certrotor", "../deploy", "--create-namespace", "--set", requiredValues, "--set", trustJob,
		"--set", "hostKeys.enabled=true,hostKeys.firstUse=true,hostKeys.plainKubelets=cp-.*,bootstrap.enabled=true,caReader.enabled=true,fleet.enabled=true,dashboard.enabled=true"}
	release(install...)
	for _, name := range []string{"kept", "stolen"} {
		key := filepath.Join(t.TempDir(), "key")
		check(t, exec.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key).Run())
		hosts("add", name, key+".pub")
	}
	hosts("revoke", "stolen")
	before := hosts("list") + hosts("kubeconfig")

	release(install...)
	release("uninstall", "certrotor")
	release(install...)
	if after := hosts("list") + hosts("kubeconfig"); after != before || !strings.Contains(after, "revoked") {
		t.Errorf("the hosts were\n%s\nand now are\n%s", before, after)
	}
}
