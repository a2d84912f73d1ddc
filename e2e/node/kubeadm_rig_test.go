//go:build e2e && linux

package node

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// hostNetwork is on a bridge in the test's network namespace. The first host has .11.
const hostNetwork = "198.51.100."

// A kubeadmCluster is made by the real kubeadm, on hosts that each have a network namespace.
type kubeadmCluster struct {
	t           *testing.T
	bin, images string
	hosts       map[string]host
}

func newKubeadmCluster(t *testing.T) *kubeadmCluster {
	isolate(t)
	// A bridge with no MAC address of its own takes its ports' lowest, so a host that joins would cut the others off until ARP expires.
	local(t, "sh", "-ec", "ip link add name hosts address 02:00:00:00:00:01 type bridge; ip address add "+hostNetwork+"1/24 dev hosts; ip link set hosts up; echo 1 >/proc/sys/net/ipv4/ip_forward")
	c := &kubeadmCluster{t: t, bin: testpki.Must(controlplane.Binaries()), images: t.TempDir(), hosts: map[string]host{}}
	for _, program := range []string{"pause", "workload"} {
		local(t, "env", "CGO_ENABLED=0", "go", "build", "-trimpath", "-o", c.images, "./testdata/"+program)
		c.buildImage(program+":1", c.images+"/"+program)
	}
	c.buildImage("etcd:3.4.16", c.bin+"/etcd")
	c.buildImage("kube-proxy:v"+controlplane.Version(), c.bin+"/kube-proxy", "/usr/sbin/nft")
	for _, program := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		c.buildImage(program+":v"+controlplane.Version(), c.bin+"/"+program)
	}
	first := c.powerOn("cp-1")
	first.long("sed -i s/VERSION/v" + controlplane.Version() + "/ /etc/kubeadm/cluster.yaml; kubeadm init --config /etc/kubeadm/cluster.yaml")
	// A privileged container needs capabilities that a test's host does not have.
	first.run(`kubectl --namespace kube-system patch daemonset kube-proxy --type json --patch '[{"op": "replace",
		"path": "/spec/template/spec/containers/0/securityContext", "value": {"capabilities": {"add": ["NET_ADMIN"]}}}]'`)
	return c
}

// buildImage packs programs with their libraries. The first is the entry point.
func (c *kubeadmCluster) buildImage(tag string, programs ...string) {
	name, _, _ := strings.Cut(tag, ":")
	root := c.t.TempDir()
	// Without this file nft lists protocols by number, and a kube-proxy that restarts deletes its own rules.
	testpki.Must(0, os.Mkdir(root+"/etc", 0o755))
	testfiles.Write(root+"/etc/protocols", []byte("tcp 6 TCP\nudp 17 UDP\n"))
	for _, program := range programs {
		local(c.t, "install", "-D", program, root+"/usr/local/bin/"+filepath.Base(program))
		// The servers name only the dynamic loader, and ldd then calls them static.
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(local(c.t, "sh", "-c", `ldd "$0" 2>/dev/null; ldd /bin/true; true`, program), -1) {
			local(c.t, "install", "-D", library, root+library)
		}
	}
	local(c.t, "bash", "-ec", `cd "$(mktemp -d -p "$1")"; chmod 755 "$0"; tar -C "$0" -cf layer.tar .
		printf '{"os":"linux","architecture":"`+runtime.GOARCH+`","config":{"Env":["PATH=/usr/local/bin"],"Entrypoint":["`+name+`"]},"rootfs":{"type":"layers","diff_ids":["sha256:%.64s"]}}' "$(sha256sum layer.tar)" >config.json
		echo '[{"Config":"config.json","RepoTags":["localhost/`+tag+`"],"Layers":["layer.tar"]}]' >manifest.json
		tar -cf ../`+name+`.tar manifest.json config.json layer.tar; rm layer.tar`, root, c.images)
}

// powerOn boots a host with containerd, a kubelet's unit and our package.
func (c *kubeadmCluster) powerOn(name string) host {
	h, number := bootWith(c.t, c.bin, syscall.CLONE_NEWNET), 11+len(c.hosts)
	c.hosts[name] = h
	local(c.t, "sh", "-ec", fmt.Sprintf("ip link add name host%[1]d type veth peer name eth0 netns %[2]d; ip link set host%[1]d master hosts up; "+
		"ip route add 10.244.%[1]d.0/24 via %[3]s%[1]d", number, h.pid, hostNetwork))
	h.installRuntime()
	local(c.t, "cp", "-R", "testdata/kubeadm/.", fmt.Sprintf("/proc/%d/root", h.pid))
	h.upload(deb, "/tmp/certrotor.deb")
	h.upload(imageArchive, "/tmp/image.tar")
	h.run(fmt.Sprintf(`hostname %[1]s; printf '127.0.0.1 localhost\n%[2]s%[3]d %[1]s\n' >/etc/hosts
		ip link set lo up; ip link set eth0 up; ip address add %[2]s%[3]d/24 dev eth0; ip route add default via %[2]s1; echo 1 >/proc/sys/net/ipv4/ip_forward
		sed -i s/10.244.0.0/10.244.%[3]d.0/ /etc/cni/net.d/pods.conflist; rm /var/lib/kubelet/config.yaml; mkdir -p /lib/modules /etc/kubernetes/manifests
		ln -s /etc/kubernetes/admin.conf /root/admin.kubeconfig; dpkg --install /tmp/certrotor.deb; systemctl daemon-reload; systemctl start containerd
		export CONTAINERD_NAMESPACE=k8s.io; ctr images import /tmp/image.tar
		ctr images tag $(ctr images list --quiet | grep ^localhost/certrotor:) registry.example.com/certrotor:1`, name, hostNetwork, number))
	for _, image := range testpki.Must(filepath.Glob(c.images + "/*.tar")) {
		if strings.HasPrefix(name, "cp-") || regexp.MustCompile(`(pause|workload|proxy)\.tar$`).MatchString(image) {
			h.upload(image, "/tmp/image.tar")
			h.run("ctr --namespace k8s.io images import /tmp/image.tar; rm /tmp/image.tar")
		}
	}
	return h
}

// join makes a control-plane host of a name that begins with "cp-".
func (c *kubeadmCluster) join(t *testing.T, name string) host {
	first, h := c.hosts["cp-1"].in(t), c.powerOn(name).in(t)
	command := first.run("kubeadm token create --print-join-command 2>/dev/null") + " --ignore-preflight-errors all --patches /etc/kubeadm/patches"
	if strings.HasPrefix(name, "cp-") {
		command += " --control-plane --certificate-key " + first.run("kubeadm init phase upload-certs --upload-certs --config /etc/kubeadm/cluster.yaml 2>/dev/null | tail -n 1")
	}
	h.long(command)
	first.await("kubectl wait --for condition=Ready node/" + name)
	return h
}

// long is run for a script that takes minutes.
func (h host) long(script string) string {
	h.t.Helper()
	out, err := h.tryFor(15*time.Minute, script)
	if err != nil {
		h.t.Fatalf("%s\n%v\n%s", script, err, out)
	}
	return out
}

// exits wants an exit code, and returns the output.
func (h host) exits(code int, script string) string {
	h.t.Helper()
	return h.long(fmt.Sprintf("code=0; %s || code=$?; ((code == %d))", script, code))
}

// starts counts how often the host has started each program.
func (h host) starts() map[string]int {
	counts := map[string]int{"kubelet": strings.Count(h.run("journalctl --unit kubelet --identifier systemd --output cat"), "Started ")}
	for _, match := range regexp.MustCompile(`Name:(etcd|kube-[a-z-]+),Attempt:\d+,} returns container id`).FindAllStringSubmatch(h.run("journalctl --unit containerd --output cat | grep 'returns container id' || true"), -1) {
		counts[match[1]]++
	}
	return counts
}

// measure logs what restarts during work, and for how long the first host's API server, and all of them at once, were away.
func (c *kubeadmCluster) measure(t *testing.T, work func()) (restarts map[string]int, allAway time.Duration) {
	before := map[string]map[string]int{}
	for name, h := range c.hosts {
		before[name] = h.in(t).starts()
	}
	var done atomic.Bool
	var firstAway time.Duration
	ended, began, count := make(chan struct{}), time.Now(), len(c.hosts)
	go func() {
		defer close(ended)
		client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}}
		isReady := func(number int) bool {
			response, err := client.Get(fmt.Sprintf("https://%s%d:6443/readyz", hostNetwork, number))
			return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
		}
		for last := time.Now(); !done.Load(); last = time.Now() {
			time.Sleep(250 * time.Millisecond)
			number := 11
			for number < 11+count && !isReady(number) {
				number++
			}
			if number > 11 {
				firstAway += time.Since(last)
			}
			if number == 11+count {
				allAway += time.Since(last)
			}
		}
	}()
	func() {
		defer func() { done.Store(true); <-ended }()
		work()
	}()
	took, restarts := time.Since(began), map[string]int{}
	for name, h := range c.hosts {
		for program, n := range h.in(t).starts() {
			if n > before[name][program] {
				restarts[name+" "+program] = n - before[name][program]
			}
		}
	}
	// This is printed for a test that passes too.
	_, _ = fmt.Fprintf(os.Stdout, "%s took %.0f s. The API was away for %.0f s on cp-1, and %.0f s on all hosts. Restarts: %v\n",
		t.Name(), took.Seconds(), firstAway.Seconds(), allAway.Seconds(), restarts)
	return restarts, allAway
}
