package node_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/node"
)

const (
	nodeName = "node-1"
	lifetime = 10 * time.Hour
)

// A host is one machine and the cluster that it can reach, on fake time.
type host struct {
	*testing.T
	*node.Node
	config  node.Config
	log     testrun.Log
	stop    func()
	cluster *fake.Cluster
	server  atomic.Pointer[fake.Server]

	// down refuses connections, and only, if set, is the one address that answers.
	down atomic.Bool
	only atomic.Pointer[string]

	mu    sync.Mutex
	calls []fake.Call
	conns []*mutableConn
}

// onHost runs test with a cluster that approves everything, and a Node that has localhost.
func onHost(t *testing.T, test func(h *host)) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		h := &host{T: t}
		h.config = node.Config{
			Name: nodeName, Dir: filepath.Join(dir, "pki"), Dial: h.dial, Logger: h.log.Logger(),
			Kubeconfig: filepath.Join(dir, "kubeconfig"), BootstrapKubeconfig: filepath.Join(dir, "bootstrap"),
		}
		h.rebuildCluster()
		h.newToken()
		test(h)
	})
}

// rebuildCluster puts a new cluster with a new CA at the same address.
func (h *host) rebuildCluster() {
	h.cluster = fake.New(fake.Config{})
	h.configure(fake.Config{Decide: fake.ApproveAll})
	h.cluster.SetAddresses(nodeName, "localhost")
	server := h.cluster.Serve(nil)
	h.Cleanup(server.Close)
	if old := h.server.Swap(server); old != nil {
		old.Close()
	}
}

func (h *host) configure(config fake.Config) {
	fault := config.Fault
	config.Lifetime, config.Fault = lifetime, func(call fake.Call) error {
		h.mu.Lock()
		h.calls = append(h.calls, call)
		h.mu.Unlock()
		if fault == nil {
			return nil
		}
		return fault(call)
	}
	h.cluster.Configure(config)
}

// takeCalls returns the API calls since the last time, as "verb resource".
func (h *host) takeCalls() (calls []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, call := range h.calls {
		calls = append(calls, call.Verb+" "+strings.Replace(call.Resource, "certificatesigningrequests", "csr", 1))
	}
	h.calls = nil
	return calls
}

func (h *host) newToken() {
	h.replace(h.config.BootstrapKubeconfig, h.server.Load().BootstrapKubeconfig())
}

// replace dates the file a second after both kubeconfigs, because the disk's clock is not the test's.
func (h *host) replace(path string, data []byte) {
	var date time.Time
	testfiles.Write(path, data)
	for _, file := range []string{h.config.Kubeconfig, h.config.BootstrapKubeconfig} {
		if info, err := os.Stat(file); err == nil && info.ModTime().After(date) {
			date = info.ModTime()
		}
	}
	h.check(os.Chtimes(path, date, date.Add(time.Second)))
}

// edit changes the one cluster and the one user of a kubeconfig.
func (h *host) edit(path string, change func(*clientcmdapi.Cluster, *clientcmdapi.AuthInfo)) {
	file := testpki.Must(clientcmd.LoadFromFile(path))
	context := file.Contexts[file.CurrentContext]
	change(file.Clusters[context.Cluster], file.AuthInfos[context.AuthInfo])
	h.replace(path, testpki.Must(clientcmd.Write(*file)))
}

// A mutableConn can go silent, as a connection does behind a firewall that forgot it.
type mutableConn struct {
	net.Conn
	silent atomic.Bool
}

func (c *mutableConn) Read(data []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(data); err != nil || !c.silent.Load() {
			return n, err
		}
	}
}

func (h *host) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if only := h.only.Load(); h.down.Load() || only != nil && *only != address {
		return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	}
	conn, err := h.server.Load().Dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.conns = append(h.conns, &mutableConn{Conn: conn})
	return h.conns[len(h.conns)-1], nil
}

func (h *host) eachConn(do func(*mutableConn)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, conn := range h.conns {
		do(conn)
	}
}

func (h *host) breakConnections() { h.eachConn(func(conn *mutableConn) { _ = conn.Close() }) }

// boot starts the node, after stopping the one that runs.
func (h *host) boot() {
	h.Helper()
	if h.stop != nil {
		h.stop()
	}
	var err error
	h.Node, err = node.New(h.config)
	h.check(err)
	h.stop = testrun.Start(h.T, h.Node.Run)
	synctest.Wait()
}

func (h *host) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (h *host) setAddresses(addresses ...string) {
	h.cluster.SetAddresses(nodeName, addresses...)
	synctest.Wait()
}

func (h *host) check(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *host) wantServing(want string) {
	h.Helper()
	got := ""
	if pair := h.Serving().Current(); pair != nil {
		got = names.Of(pair.Leaf).Alternative().String()
	}
	if got != want {
		h.Fatalf("serving %q, want %q; status: %s; %+v", got, want, h.Serving().Status(), h.Status())
	}
}

func (h *host) wantRequests(client, serving int) {
	h.Helper()
	count := map[string]int{}
	for _, request := range h.cluster.Requests() {
		count[request.Spec.SignerName]++
	}
	if gotClient, gotServing := count[certv1.KubeAPIServerClientKubeletSignerName], count[certv1.KubeletServingSignerName]; gotClient != client || gotServing != serving {
		h.Fatalf("%d client and %d serving requests, want %d and %d; client: %s", gotClient, gotServing, client, serving, h.Client().Status())
	}
}

func (h *host) wantText(got string, parts ...string) {
	h.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			h.Errorf("%q lacks %q", got, part)
		}
	}
}

// readNode fails unless config authenticates as the node.
func (h *host) readNode(config *rest.Config) error {
	conn := testpki.Must(kube.Connect(config))
	defer conn.CloseIdle()
	_, err := kube.Nodes().On(conn, "").Get(h.Context(), h.config.Name, metav1.GetOptions{})
	return err
}

// wantWorkingKubeconfig reads the file afresh, as kubectl would.
func (h *host) wantWorkingKubeconfig() *rest.Config {
	h.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", h.config.Kubeconfig)
	h.check(err)
	h.check(rest.LoadTLSFiles(config))
	config.Dial, config.CertFile, config.KeyFile, config.CAFile = h.dial, "", "", ""
	h.check(h.readNode(config))
	return config
}

// issue returns a client certificate from the cluster, and leaves no request.
func (h *host) issue(user string) *tls.Certificate {
	request := testpki.Must(csr.New(testpki.NewKey(), csr.Spec{SignerName: certv1.KubeAPIServerClientSignerName},
		csr.Template{Subject: pkix.Name{CommonName: user, Organization: []string{"system:nodes"}}}))
	pair := testpki.Must(request.Obtain(h.Context(), h.cluster.CSRs(), nil))
	h.check(h.cluster.Delete(request.Name()))
	return pair
}

// plantForeignClient stores a client certificate for this node from a CA that the cluster does not know.
func (h *host) plantForeignClient() {
	pair := testpki.NewCA("other").Leaf(func(c *x509.Certificate) {
		c.Subject, c.DNSNames, c.IPAddresses = pkix.Name{CommonName: "system:node:" + nodeName, Organization: []string{"system:nodes"}}, nil, nil
	})
	testfiles.Replace(h.clientFile(), pair.Cert, pair.Key)
}

func (h *host) clientFile() string { return filepath.Join(h.config.Dir, "kubelet-client-current.pem") }
