//go:build e2e && linux

package node

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// These addresses exist only in the test's network namespace.
const serviceIP, firstIP, secondIP = "10.96.0.1", "192.0.2.7", "192.0.2.8"

func TestTheControlPlaneHasAKubelet(t *testing.T) {
	local(t, testpki.Must(controlplane.Binaries())+"/kubelet", "--version")
}

// A cluster adds to the control plane what pods need. Its API server checks the kubelet's certificate.
type cluster struct {
	*controlplane.Cluster
	*proxy
}

func startCluster(t *testing.T) *cluster {
	for _, address := range []string{serviceIP, firstIP, secondIP} {
		local(t, "ip", "address", "replace", address+"/32", "dev", "lo")
	}
	caFile, clientFile := filepath.Join(t.TempDir(), "ca.crt"), filepath.Join(t.TempDir(), "client.pem")
	dialKubeletsWith := func(ca testpki.Pair) {
		client := ca.Leaf(func(c *x509.Certificate) { c.Subject.Organization = []string{"system:masters"} })
		testfiles.Write(caFile, ca.Cert)
		testfiles.Write(clientFile, client.Cert, client.Key)
	}
	// The cluster's CA exists only after the first start.
	dialKubeletsWith(testpki.NewCA("placeholder"))
	plane := controlplane.Start(t, controlplane.Options{APIServerFlags: []string{
		"--service-cluster-ip-range", serviceIP + "/24", "--kubelet-preferred-address-types", "InternalIP",
		"--kubelet-certificate-authority", caFile, "--kubelet-client-certificate", clientFile, "--kubelet-client-key", clientFile,
	}})
	restart := plane.StopAPIServer()
	dialKubeletsWith(plane.CA)
	server := plane.CA.Leaf(func(c *x509.Certificate) { c.IPAddresses = append(c.IPAddresses, net.ParseIP(serviceIP)) })
	testfiles.Write(plane.Dir+"/api.crt", server.Cert)
	testfiles.Write(plane.Dir+"/api.key", server.Key)
	restart()
	for program, flags := range map[string][]string{
		"kube-controller-manager": {"--controllers", "deployment,replicaset,serviceaccount,garbagecollector,nodelifecycle"},
		"kube-scheduler":          nil,
	} {
		flags = append(flags, "--kubeconfig", plane.AdminKubeconfig, "--secure-port", "0", "--leader-elect=false")
		controlplane.StartProcess(t, exec.Command(filepath.Join(plane.Bin, program), flags...))
	}
	return &cluster{plane, startProxy(t, serviceIP+":443", strings.TrimPrefix(plane.URL, "https://"))}
}

// A proxy stands in for kube-proxy, and for the load balancer that the kubelet dials.
type proxy struct{ connections sync.Map }

func (p *proxy) dropConnections() {
	for connection := range p.connections.Range {
		_ = connection.(net.Conn).Close()
	}
}

func startProxy(t *testing.T, from, to string) *proxy {
	p := new(proxy)
	listener := testpki.Must(net.Listen("tcp", from))
	t.Cleanup(func() { _ = listener.Close() })
	relay := func(dst, src net.Conn) { _, _ = io.Copy(dst, src); _ = dst.Close() }
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			if far, err := net.Dial("tcp", to); err == nil {
				p.connections.Store(near, nil)
				go relay(near, far)
				go relay(far, near)
			}
		}
	}()
	return p
}

func (h host) installRuntime() {
	for _, name := range []string{"containerd", "runc", "containernetworking-plugins"} {
		h.upload(os.Getenv("RUNTIME_DEBS")+"/"+name+"_*.deb", "/tmp/runtime.deb")
		h.run("dpkg --fsys-tarfile /tmp/runtime.deb | tar -x -C / --keep-directory-symlink")
	}
	local(h.t, "cp", "-R", "testdata/kubelet/.", fmt.Sprintf("/proc/%d/root", h.pid))
}

// join starts containerd and a kubelet that rotates its own certificates, with kubeadm's paths.
func (h host) join(c *cluster) {
	h.installRuntime()
	h.write("/etc/default/kubelet", []byte("NODE_IP="+firstIP+"\n"))
	h.write("/etc/kubernetes/pki/ca.crt", c.CA.Cert)
	h.write("/etc/kubernetes/bootstrap-kubelet.conf", bytes.ReplaceAll(testfiles.Read(c.BootstrapKubeconfig()), []byte(c.URL), []byte("https://"+serviceIP)))
	h.upload(c.AdminKubeconfig, "/root/admin.kubeconfig")
	h.run("mkdir /etc/kubernetes/kubelet.conf.d; systemctl daemon-reload; systemctl start containerd")
	h.importPause()
	h.run("systemctl start kubelet")
	h.await("kubectl wait --for condition=Ready node/node-1")
	h.run("rm /etc/kubernetes/bootstrap-kubelet.conf")
}

func (h host) importPause() {
	program := filepath.Join(h.t.TempDir(), "pause")
	local(h.t, "env", "CGO_ENABLED=0", "go", "build", "-trimpath", "-o", program, "./testdata/pause")
	h.upload(program, "/tmp/image/pause")
	h.run(`cd /tmp/image
		tar -cf layer.tar --mode 755 pause
		printf '{"os":"linux","architecture":"` + runtime.GOARCH + `","config":{"Entrypoint":["/pause"]},"rootfs":{"type":"layers","diff_ids":["sha256:%.64s"]}}' "$(sha256sum layer.tar)" >config.json
		echo '[{"Config":"config.json","RepoTags":["localhost/pause:1"],"Layers":["layer.tar"]}]' >manifest.json
		tar -c manifest.json config.json layer.tar | ctr --namespace k8s.io images import -`)
}
