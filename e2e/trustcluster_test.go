//go:build e2e

package e2e

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

const trustNamespace = "certrotor-trust"

// A trustCluster has deploy/trust applied, and credentials with exactly its permissions.
type trustCluster struct {
	*controlplane.Cluster
	t          *testing.T
	kubeconfig string
}

func newTrustCluster(t *testing.T, apiServerFlags ...string) trustCluster {
	c := controlplane.Start(t, controlplane.Options{APIServerFlags: apiServerFlags})
	c.Kubectl("apply", "--warnings-as-errors", "--kustomize", "../deploy/trust")
	return trustCluster{c, t, c.ServiceAccountKubeconfig(trustNamespace, "certrotor-trust")}
}

// put creates or replaces objects, and so drops any field that the manifest lacks.
func (c trustCluster) put(manifest string) {
	c.t.Helper()
	file := filepath.Join(c.t.TempDir(), "manifest.yaml")
	// An older kubectl takes a file that starts with a brace for JSON.
	testfiles.Write(file, []byte("# YAML\n"+manifest))
	verb := "create"
	if c.Kubectl("get", "--ignore-not-found", "--output", "name", "--filename", file) != "" {
		verb = "replace"
	}
	c.Kubectl(verb, "--filename", file)
}

func (c trustCluster) putCAs(kind, namespace string, parts ...[]byte) {
	c.t.Helper()
	field := map[string]string{"ConfigMap": "data", "Secret": "stringData"}[kind]
	c.put(fmt.Sprintf("{apiVersion: v1, kind: %s, metadata: {name: ca-bundle, namespace: %s}, %s: {ca.crt: %q}}", kind, namespace, field, slices.Concat(parts...)))
}

// inspect returns the caBundles of an object, and all else that a user has set in it.
func (c trustCluster) inspect(path string) (bundles [][]byte, rest string) {
	var object map[string]any
	check(c.t, json.Unmarshal(testpki.Must(c.Admin.RESTClient().Get().AbsPath(path).DoRaw(c.t.Context())), &object))
	delete(object, "status")
	for _, name := range []string{"resourceVersion", "generation", "managedFields"} {
		unstructured.RemoveNestedField(object, "metadata", name)
	}
	var visit func(node any)
	visit = func(node any) {
		switch node := node.(type) {
		case []any:
			for _, child := range node {
				visit(child)
			}
		case map[string]any:
			if text, ok := node["caBundle"].(string); ok {
				bundles = append(bundles, testpki.Must(base64.StdEncoding.DecodeString(text)))
				delete(node, "caBundle")
			}
			for _, child := range node {
				visit(child)
			}
		}
	}
	visit(object)
	return bundles, string(testpki.Must(json.Marshal(object)))
}

// awaitCAs waits until the object has this many caBundles, each with exactly these CAs.
func (c trustCluster) awaitCAs(path string, count int, cas ...testpki.Pair) {
	c.t.Helper()
	controlplane.Await(c.t, fmt.Sprint(len(cas), " CAs in ", path), func() bool {
		bundles, _ := c.inspect(path)
		return len(bundles) == count && !slices.ContainsFunc(bundles, func(bundle []byte) bool {
			return bytes.Count(bundle, []byte("BEGIN")) != len(cas) ||
				slices.ContainsFunc(cas, func(ca testpki.Pair) bool { return !bytes.Contains(bundle, ca.Cert) })
		})
	})
}

func (c trustCluster) patches() int {
	calls := c.Calls("system:serviceaccount:certrotor-trust:certrotor-trust")
	return len(slices.DeleteFunc(calls, func(call string) bool { return !strings.HasPrefix(call, "patch ") }))
}

// startPod runs the Deployment's container as a process.
func (c trustCluster) startPod(flags ...string) *controlplane.Process {
	deployment := testpki.Must(c.Admin.AppsV1().Deployments(trustNamespace).Get(c.t.Context(), "certrotor-trust", metav1.GetOptions{}))
	container := deployment.Spec.Template.Spec.Containers[0]
	settings := testpki.Must(c.Admin.CoreV1().ConfigMaps(trustNamespace).Get(c.t.Context(), container.EnvFrom[0].ConfigMapRef.Name, metav1.GetOptions{}))
	cmd := exec.Command(binary, slices.Concat(container.Args, []string{"--kubeconfig", c.kubeconfig, "--metrics-addr", controlplane.FreeAddr()}, flags)...)
	for name, value := range settings.Data {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return controlplane.StartProcess(c.t, cmd)
}
