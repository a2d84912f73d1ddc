//go:build e2e

package e2e

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestTheAgentOnARealHost(t *testing.T) {
	f := newFleet(t, controlplane.Options{})
	t.Run("status beside a kubelet", func(t *testing.T) { testStatusOfAKubelet(t, f) })
	f.approveServing(t)
	for name, test := range map[string]func(*testing.T, fleet){
		"kube-controller-manager": testAKubernetesServerFollowsEveryRotation,
		"stalled clients":         testStalledClientsUseNothingUp,
		"a full disk":             testStatusNamesAFullDisk,
		"replicas on a Secret":    testReplicasShareASecret,
	} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, f) })
	}
}

// bootAfter starts the agent from a shell that has first run setup.
func (m *machine) bootAfter(setup string, flags ...string) *machine {
	m.Process = controlplane.StartProcess(m.t, exec.Command("sh", append([]string{"-ec", setup + `; exec "$@"`, "sh"}, m.command(flags...).Args...)...))
	return m
}

func testAKubernetesServerFollowsEveryRotation(t *testing.T, f fleet) {
	m := f.newMachine(t, "localhost")
	m.boot("--out-dir", m.path("out")).awaitLog("wrote the files")
	var addrs []string
	for _, files := range [][2]string{{"out/tls.crt", "out/tls.key"}, {"kubelet-server-current.pem", "kubelet-server-current.pem"}} {
		addr := controlplane.FreeAddr()
		host, port, _ := net.SplitHostPort(addr)
		controlplane.StartProcess(t, exec.Command(filepath.Join(m.Bin, "kube-controller-manager"), "--kubeconfig", m.AdminKubeconfig, "--leader-elect=false",
			"--controllers", "csrcleaner", "--bind-address", host, "--secure-port", port, "--tls-cert-file", m.path(files[0]), "--tls-private-key-file", m.path(files[1])))
		addrs = append(addrs, addr)
	}
	for i, host := 0, "localhost"; i < 4; i++ {
		m.SetAddresses(m.name, host)
		for _, addr := range addrs {
			controlplane.Await(t, host+" from the server", func() bool { return served(addr, host, m.CA.Pool()) != nil })
		}
		time.Sleep(time.Second) // The server serves a file before it watches it.
		host = fmt.Sprintf("host-%d.test", i)
	}
}

func testStalledClientsUseNothingUp(t *testing.T, f fleet) {
	m, metrics := f.newMachine(t, "localhost"), controlplane.FreeAddr()
	m.bootAfter("ulimit -n 320; ulimit -d 196608", "--metrics-addr", metrics, "--out-dir", m.path("out")).awaitServing("localhost")
	stall := func(addr, start string, count int) {
		for range count {
			conn := testpki.Must(net.Dial("tcp", addr))
			t.Cleanup(func() { _ = conn.Close() })
			_ = conn.SetDeadline(time.Now().Add(20 * time.Millisecond))
			_, _ = conn.Write([]byte(start))
		}
	}
	stall(metrics, "GET /healthz HTTP/1.1\r\nHost: a\r\nLong: "+strings.Repeat("a", 1000<<10), 300)
	stall(metrics, "POST /healthz HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n", 1100)
	stall(m.addr, "\x16\x03\x01\x40\x00", 1100)

	m.SetAddresses(m.name, "new.test")
	controlplane.Await(t, "the delivery", func() bool { return strings.Count(m.Log(), "wrote the files") == 2 })
	m.awaitServing("new.test")
	response := testpki.Must((&http.Client{Timeout: controlplane.Patience}).Get("http://" + metrics + "/readyz"))
	_ = response.Body.Close()
	if peak := m.MemoryMiB("VmHWM"); response.StatusCode != http.StatusOK || peak > 64 || strings.Contains(m.Log(), "too many open files") {
		t.Errorf("/readyz says %s, and the memory peaked at %.0f MiB", response.Status, peak)
	}
}

func testStatusNamesAFullDisk(t *testing.T, f fleet) {
	m := f.newMachine(t, "localhost")
	// The small disk exists only in the shell's own mount namespace.
	cmd := exec.Command("sh", append([]string{"-c", `mount -t tmpfs -o size=128k small "$DISK" && "$@" || exit
		cat /dev/zero >"$DISK/filler"; "$1" status "$DISK" --offline`, "sh"}, binary, "agent", "--once", "--node-name", m.name, "--bootstrap-kubeconfig", m.path("bootstrap"))...)
	disk := t.TempDir()
	cmd.Env = append(os.Environ(), "DISK="+disk, "CERTROTOR_CERT_DIR="+disk)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	if out, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(string(out), "the disk of "+disk+" is full") {
		t.Errorf("%v\n%s", err, out)
	}
}

// A kubelet's folder has bare PEM, and nothing about a request that waits.
func testStatusOfAKubelet(t *testing.T, f fleet) {
	m, root := f.newMachine(t, "localhost"), t.TempDir()
	m.boot().awaitLog(`msg="waiting for approval" certificate=serving`)
	m.Kill()
	dir, stored := filepath.Join(root, "pki"), testfiles.Read(m.path("kubelet-client-current.pem"))
	testfiles.Write(dir+"/kubelet-client-current.pem", regexp.MustCompile(`(?m)^#.*\n`).ReplaceAll(stored, nil))

	out, code := run(t, "status", dir, "--kubeconfig", m.AdminKubeconfig)
	if code != 3 || !strings.Contains(out, "kubelet-server: invalid") || !strings.Contains(out, "kubectl certificate approve "+m.requests(servingSigner)[0].Name) {
		t.Errorf("exit code %d:\n%s", code, out)
	}
	if out, code = run(t, "status", dir, "--offline"); code != 0 {
		t.Errorf("nothing says that the kubelet wants a serving certificate, but the exit code is %d:\n%s", code, out)
	}
	testfiles.Write(root+"/config.yaml", []byte("\ufeffkind: KubeletConfiguration\r\nserverTLSBootstrap: true\r\n"))
	testfiles.Write(dir+"/kubelet-client-current.pem", stored) // The settings also count where an agent keeps this one.
	if out, code = run(t, "status", dir, "--offline"); code != 3 || !strings.Contains(out, "kubectl logs") {
		t.Errorf("exit code %d:\n%s", code, out)
	}
}

func testReplicasShareASecret(t *testing.T, f fleet) {
	m, addrs := f.newMachine(t), []string{controlplane.FreeAddr(), controlplane.FreeAddr()}
	m.Kubectl("create", "serviceaccount", "hub")
	m.Kubectl("create", "role", "hub", "--resource", "secrets", "--verb", "create,get,list,watch,update")
	m.Kubectl("create", "rolebinding", "hub", "--role", "hub", "--serviceaccount", "default:hub")
	m.Kubectl("create", "clusterrolebinding", "hub", "--clusterrole", "system:node-bootstrapper", "--serviceaccount", "default:hub")
	check(t, os.Rename(m.Kubeconfig("stale", "stale"), m.path("kubeconfig")))
	request := []string{"request", "--kubeconfig", m.path("kubeconfig"), "--secret", "default/hub", "--signer", certv1.KubeAPIServerClientSignerName, "--common-name", m.name}
	start(t, append(request, "--serve", addrs[0])...)
	m.Process = start(t, append(request, "--serve", addrs[1], "--cert-dir", m.dir)...)
	m.awaitLog("Unauthorized")
	check(t, os.Rename(m.ServiceAccountKubeconfig("default", "hub"), m.path("kubeconfig")))

	m.awaitLog("waiting for approval")
	m.Kubectl("certificate", "approve", m.requests(certv1.KubeAPIServerClientSignerName)[0].Name)
	controlplane.Await(t, "status to show the Secret", func() bool {
		out, code := run(t, "status", m.dir, "--offline")
		return code == 0 && strings.Contains(out, "default/hub")
	})
	stored := testpki.Must(m.Admin.CoreV1().Secrets("default").Get(t.Context(), "hub", metav1.GetOptions{}))
	leaf := testpki.Must(tls.X509KeyPair(stored.Data["tls.crt"], stored.Data["tls.key"])).Leaf
	for _, addr := range addrs {
		controlplane.Await(t, "the Secret's certificate", func() bool {
			conn, err := tls.Dial("tcp", addr, &tls.Config{InsecureSkipVerify: true})
			if err != nil {
				return false
			}
			defer func() { _ = conn.Close() }()
			return conn.ConnectionState().PeerCertificates[0].Equal(leaf)
		})
	}
	files, _ := filepath.Glob(m.path("*.pem"))
	if requests := m.requests(certv1.KubeAPIServerClientSignerName); len(requests) != 1 || len(files) > 0 {
		t.Errorf("%d requests, and the files %v", len(requests), files)
	}
}
