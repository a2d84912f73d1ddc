package controlplane

import (
	"crypto/rand"
	"encoding/json"
	"net"
	"os/exec"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// Kubectl runs kubectl as the administrator and returns its output. An error fails the test.
func (c *Cluster) Kubectl(args ...string) string {
	c.t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(filepath.Join(c.Bin, "kubectl"),
		append([]string{"--kubeconfig", c.AdminKubeconfig, "--cache-dir", filepath.Join(c.Dir, "kubectl")}, args...)...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		c.t.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// Kubeconfig writes NAME.kubeconfig with a bearer token, and returns its path.
func (c *Cluster) Kubeconfig(name, token string) string {
	return c.write(name+".kubeconfig", testpki.Must(clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"local": {Server: c.URL, CertificateAuthorityData: c.CA.Cert}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{"local": {Cluster: "local", AuthInfo: name}},
		CurrentContext: "local",
	})))
}

// ServiceAccountKubeconfig returns a kubeconfig with exactly the permissions of an existing ServiceAccount.
func (c *Cluster) ServiceAccountKubeconfig(namespace, name string) string {
	return c.Kubeconfig(name, c.Kubectl("--namespace", namespace, "create", "token", name))
}

// BootstrapKubeconfig makes a bootstrap token and returns a kubeconfig with it.
// The token may do nothing until deploy/bootstrap is applied.
func (c *Cluster) BootstrapKubeconfig() string {
	id, secret := strings.ToLower(rand.Text()[:6]), strings.ToLower(rand.Text()[:16])
	c.Kubectl("--namespace", "kube-system", "create", "secret", "generic", "bootstrap-token-"+id,
		"--type", string(corev1.SecretTypeBootstrapToken), "--from-literal", "token-id="+id,
		"--from-literal", "token-secret="+secret, "--from-literal", "usage-bootstrap-authentication=true")
	return c.Kubeconfig("bootstrap-"+id, id+"."+secret)
}

// SetAddresses replaces the addresses of a Node, which it creates if need be.
func (c *Cluster) SetAddresses(node string, addresses ...string) {
	c.t.Helper()
	list := []corev1.NodeAddress{}
	for _, address := range addresses {
		kind := corev1.NodeHostName
		if net.ParseIP(address) != nil {
			kind = corev1.NodeInternalIP
		}
		list = append(list, corev1.NodeAddress{Type: kind, Address: address})
	}
	nodes := c.Admin.CoreV1().Nodes()
	patch := `{"status":{"addresses":` + string(testpki.Must(json.Marshal(list))) + `}}`
	_, err := nodes.Patch(c.t.Context(), node, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, "status")
	if apierrors.IsNotFound(err) {
		_, err = nodes.Create(c.t.Context(),
			&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}, Status: corev1.NodeStatus{Addresses: list}}, metav1.CreateOptions{})
	}
	if err != nil {
		c.t.Fatal(err)
	}
}
