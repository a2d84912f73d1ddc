// Package controlplane runs a real etcd, kube-apiserver and
// kube-controller-manager on loopback, for end-to-end tests and benchmarks.
package controlplane

import (
	"cmp"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/test/testpki"
)

// ServiceIP is the cluster IP of the API server's Service.
const ServiceIP = "127.100.0.1"

// Options vary a control plane.
type Options struct {
	// SigningDuration is the longest lifetime that the signers give. The default is a year.
	SigningDuration time.Duration
	APIServerFlags  []string
}

// A Cluster is a running control plane with the Node authorizer and
// NodeRestriction. It starts empty: no Node, no token and no extra RBAC.
type Cluster struct {
	t testing.TB
	// Bin holds kubectl and the servers; Dir holds their files.
	Bin, Dir string
	URL      string
	// CA signs the API server's certificate and every approved request.
	CA              testpki.Pair
	AdminKubeconfig string
	AdminConfig     *rest.Config
	Admin           *kubernetes.Clientset

	apiServer *Process
}

// Start runs a control plane until the test ends.
func Start(t testing.TB, options Options) *Cluster {
	t.Helper()
	bin, err := Binaries()
	if err != nil {
		t.Fatal(err)
	}
	api, etcd, peer := FreeAddr(), "http://"+FreeAddr(), "http://"+FreeAddr()
	c := &Cluster{t: t, Bin: bin, Dir: t.TempDir(), URL: "https://" + api}
	c.CA = testpki.NewCA("cluster-ca", testpki.Valid(-time.Hour, 10*365*24*time.Hour))
	serving := c.CA.Leaf()
	accountKey := x509.MarshalPKCS1PrivateKey(testpki.Must(rsa.GenerateKey(rand.Reader, 2048)))
	accountKeyFile := c.write("accounts.key", pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: accountKey}))
	caFile, admin, controller := c.write("ca.crt", c.CA.Cert), rand.Text(), rand.Text()
	c.AdminKubeconfig = c.Kubeconfig("admin", admin)
	c.AdminConfig = testpki.Must(clientcmd.BuildConfigFromFlags("", c.AdminKubeconfig))
	c.AdminConfig.QPS = -1
	c.Admin = kubernetes.NewForConfigOrDie(c.AdminConfig)

	c.start("etcd", "--data-dir", filepath.Join(c.Dir, "etcd"), "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	host, port, _ := net.SplitHostPort(api)
	c.apiServer = c.start("kube-apiserver", append([]string{
		"--etcd-servers", etcd, "--bind-address", host, "--advertise-address", host, "--secure-port", port,
		"--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "127.100.0.0/24",
		"--tls-cert-file", c.write("api.crt", serving.Cert), "--tls-private-key-file", c.write("api.key", serving.Key),
		"--client-ca-file", c.write("client-ca.crt", c.CA.Cert), "--enable-bootstrap-token-auth",
		"--token-auth-file", c.write("tokens.csv", []byte(admin+",admin,1,system:masters\n"+controller+",controller,2,system:masters\n")),
		"--authorization-mode", "Node,RBAC", "--enable-admission-plugins", "NodeRestriction",
		"--service-account-issuer", "https://localhost",
		"--service-account-key-file", accountKeyFile, "--service-account-signing-key-file", accountKeyFile,
		"--audit-policy-file", c.write("audit.yaml", []byte(auditPolicy)), "--audit-log-path", filepath.Join(c.Dir, "audit.log"),
		"--audit-log-maxsize", "10000",
	}, options.APIServerFlags...)...)
	c.awaitAPIServer()

	c.start("kube-controller-manager", "--kubeconfig", c.Kubeconfig("controller", controller), "--secure-port", "0",
		"--leader-elect=false", "--controllers", "csrsigning,csrapproving,csrcleaner,root-ca-cert-publisher,serviceaccount-token",
		"--service-account-private-key-file", accountKeyFile,
		"--root-ca-file", caFile, "--cluster-signing-cert-file", c.write("signer.crt", c.CA.Cert), "--cluster-signing-key-file", c.write("signer.key", c.CA.Key),
		"--cluster-signing-duration", cmp.Or(options.SigningDuration, 365*24*time.Hour).String(),
		"--kube-api-qps", "1000", "--kube-api-burst", "2000")
	Await(t, "kube-controller-manager", func() bool {
		_, err := c.Admin.CoreV1().ConfigMaps("default").Get(t.Context(), "kube-root-ca.crt", metav1.GetOptions{})
		return err == nil
	})
	return c
}

// APIServerCPU returns the processor time that kube-apiserver has used.
func (c *Cluster) APIServerCPU() time.Duration { return c.apiServer.CPU() }

// StopAPIServer kills kube-apiserver, and returns a function that starts it again.
func (c *Cluster) StopAPIServer() (restart func()) {
	c.apiServer.Kill()
	return func() {
		c.apiServer = c.start("kube-apiserver", c.apiServer.Args[1:]...)
		c.awaitAPIServer()
	}
}

func (c *Cluster) awaitAPIServer() {
	Await(c.t, "kube-apiserver", func() bool {
		return c.Admin.RESTClient().Get().AbsPath("/readyz").Do(c.t.Context()).Error() == nil
	})
}

func (c *Cluster) start(name string, args ...string) *Process {
	return StartProcess(c.t, exec.Command(filepath.Join(c.Bin, name), args...))
}

func (c *Cluster) write(name string, data []byte) string {
	path := filepath.Join(c.Dir, name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		c.t.Fatal(err)
	}
	return path
}
