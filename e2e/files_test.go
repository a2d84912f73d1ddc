//go:build e2e

package e2e

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// nodeCredentials returns a kubeconfig for a node without pods.
func nodeCredentials(t *testing.T, c *controlplane.Cluster) string {
	pair := c.CA.Leaf(func(cert *x509.Certificate) {
		cert.Subject = pkix.Name{Organization: []string{"system:nodes"}, CommonName: "system:node:node-1"}
	})
	path := c.Kubeconfig("node-1", "")
	config := testpki.Must(clientcmd.LoadFromFile(path))
	config.AuthInfos["node-1"].ClientCertificateData, config.AuthInfos["node-1"].ClientKeyData = pair.Cert, pair.Key
	check(t, clientcmd.WriteToFile(*config, path))
	return path
}

// callerFrom returns a test of whether addr admits a client of ca. The client resumes its sessions.
func callerFrom(ca testpki.Pair, addr string, roots *x509.CertPool) (admitted func() bool) {
	pair := ca.Leaf().TLS
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		RootCAs: roots, ClientSessionCache: tls.NewLRUClientSessionCache(1),
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil },
	}}}
	return func() bool {
		response, err := client.Get("https://" + addr + "/healthz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	}
}

func TestFilesCarryAClientCARotationToRunningAgents(t *testing.T) {
	c, sshd := trustCluster{Cluster: controlplane.Start(t, controlplane.Options{}), t: t}, startOpenSSH(t)
	trustFrom := []string{"trust", "--kubeconfig", nodeCredentials(t, c.Cluster), "--from"}
	local, remote := filepath.Join(t.TempDir(), "kubelet-ca.crt"), filepath.Join(t.TempDir(), "kubelet-ca.crt")

	builtIn := slices.Concat(trustFrom, []string{
		"configmap:kube-system/extension-apiserver-authentication/client-ca-file", "--from", "configmap:kube-system/kube-root-ca.crt/ca.crt",
		"--to", "file:" + local, "--once",
	})
	if out, code := run(t, builtIn...); code != 1 || !strings.Contains(out, "forbidden") {
		t.Fatalf("without deploy/ca-reader, exit code %d:\n%s", code, out)
	}
	c.Kubectl("apply", "--kustomize", "../deploy/ca-reader")
	controlplane.Await(t, "the cluster's CA", func() bool {
		_, code := run(t, builtIn...)
		return code == 0 && bytes.Equal(testfiles.Read(local), c.CA.Cert)
	})

	a, b, stranger, secret := testpki.NewCA("a"), testpki.NewCA("b"), testpki.NewCA("stranger"), t.TempDir()
	testfiles.MountTLS(secret, c.CA.Leaf(), c.CA)
	start(t, slices.Concat(trustFrom, []string{"configmap:kube-system/ca-bundle/ca.crt", "--to", "file:" + local}, sshd.flags(remote))...)
	addrs, callers := []string{}, map[string][]func() bool{}
	for _, file := range []string{local, remote} {
		addr := controlplane.FreeAddr()
		start(t, "agent", "--serve", addr, "--client-ca-file", file,
			"--tls-cert-file", filepath.Join(secret, "tls.crt"), "--tls-private-key-file", filepath.Join(secret, "tls.key"))
		for _, ca := range []testpki.Pair{a, b, stranger} {
			callers[file] = append(callers[file], callerFrom(ca, addr, c.CA.Pool()))
		}
		addrs = append(addrs, addr)
	}
	for _, step := range []struct {
		name     string
		bundle   []byte
		admitted []bool
	}{
		{"A", a.Cert, []bool{true, false, false}},
		{"A+B", slices.Concat(a.Cert, b.Cert), []bool{true, true, false}},
		{"B", b.Cert, []bool{false, true, false}},
	} {
		c.putCAs("ConfigMap", "kube-system", step.bundle)
		for file, callers := range callers {
			controlplane.Await(t, step.name+" in "+file, func() bool {
				return bytes.Equal(testfiles.Read(file), step.bundle) &&
					slices.EqualFunc(callers, step.admitted, func(admitted func() bool, want bool) bool { return admitted() == want })
			})
		}
	}

	next := stranger.Leaf()
	testfiles.MountTLS(secret, next, stranger)
	for _, addr := range addrs {
		controlplane.Await(t, "the next serving certificate", callerFrom(b, addr, stranger.Pool()))
	}
}
