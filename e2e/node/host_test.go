//go:build e2e && linux

// Package node tests what is shipped on a host with systemd, containerd and a
// kubelet. Run it with "make e2e-node".
package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// The run script has built these.
const (
	deb          = "../../dist/*_linux_" + runtime.GOARCH + ".deb"
	rpm          = "../../dist/*_linux_" + runtime.GOARCH + ".rpm"
	archive      = "../../dist/*_linux_" + runtime.GOARCH + ".tar.gz"
	imageArchive = "../../dist/*_image.tar"
)

// A host is systemd as PID 1 of its own namespaces and root. By default it shares the test's network.
type host struct {
	t   *testing.T
	pid int
}

// isolate brings up the test's network namespace, and refuses to run in any other.
func isolate(t *testing.T) {
	own, parents := testpki.Must(os.Readlink("/proc/self/ns/net")), testpki.Must(os.Readlink(fmt.Sprintf("/proc/%d/ns/net", os.Getppid())))
	if own == parents {
		t.Fatal("these tests need a network namespace of their own; run: make e2e-node")
	}
	local(t, "ip", "link", "set", "lo", "up")
}

// boot starts a host whose /opt/kubernetes is the parent of the folder kubernetesBin.
func boot(t *testing.T, kubernetesBin string) host { return bootWith(t, kubernetesBin, 0) }

// bootWith takes the flags of further namespaces.
func bootWith(t *testing.T, kubernetesBin string, namespaces uintptr) host {
	root, groups := t.TempDir(), newCgroups(t)
	// The shell joins the cgroups, so that they become the root of its namespace.
	const join = `for group in $CGROUPS; do echo $$ >$group/cgroup.procs; done; exec unshare --cgroup "$@"`
	cmd := exec.Command("sh", "-ec", join, "sh", "testdata/boot", root, filepath.Dir(kubernetesBin))
	cmd.Env = append(os.Environ(), "CGROUPS="+strings.Join(groups, " "))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: namespaces | syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC, Setsid: true, Pdeathsig: syscall.SIGKILL,
	}
	output := testpki.Must(os.Create(filepath.Join(t.TempDir(), "output")))
	cmd.Stdout, cmd.Stderr = output, output
	testpki.Must(0, cmd.Start())
	h := host{t, cmd.Process.Pid}
	t.Cleanup(func() {
		if t.Failed() {
			journal, _ := h.try("for unit in init.scope kubelet certrotor; do journalctl --unit $unit --output cat --lines 15 | cut -c-300; done")
			t.Logf("%s\n%s", testfiles.Read(output.Name()), journal)
		}
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = output.Close()
	})
	// Until then, a command would still find this machine's root.
	controlplane.Await(t, "systemd", func() bool { return string(testfiles.Read(fmt.Sprintf("/proc/%d/comm", h.pid))) == "systemd\n" })
	h.await("systemctl is-active multi-user.target")
	return h
}

// newCgroups makes a child of each of this process's cgroups.
func newCgroups(t *testing.T) (groups []string) {
	for line := range strings.Lines(string(testfiles.Read("/proc/self/cgroup"))) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		parent := filepath.Join("/sys/fs/cgroup", strings.TrimPrefix(fields[1], "name="), fields[2])
		if _, err := os.Stat(parent + "/cgroup.procs"); err != nil {
			continue
		}
		// In cgroup v2, a group with processes gives its children no controllers.
		if fields[1] == "" {
			parent = "/sys/fs/cgroup"
		}
		group := testpki.Must(os.MkdirTemp(parent, "certrotor-test-"))
		if fields[1] == "cpuset" {
			testfiles.Write(group+"/cpuset.cpus", testfiles.Read(parent+"/cpuset.cpus"))
			testfiles.Write(group+"/cpuset.mems", testfiles.Read(parent+"/cpuset.mems"))
		}
		testpki.Must(0, os.Chmod(group, 0o755))
		t.Cleanup(func() {
			controlplane.Await(t, "the removal of "+group, func() bool { return removeCgroup(group) == nil })
		})
		groups = append(groups, group)
	}
	return groups
}

func removeCgroup(group string) error {
	children, _ := os.ReadDir(group)
	for _, child := range children {
		if child.IsDir() {
			_ = removeCgroup(filepath.Join(group, child.Name()))
		}
	}
	return os.Remove(group)
}

// in returns the host for a subtest.
func (h host) in(t *testing.T) host { return host{t, h.pid} }

func (h host) try(script string) (output string, err error) { return h.tryFor(2*time.Minute, script) }

func (h host) tryFor(limit time.Duration, script string) (output string, err error) {
	cmd := exec.Command("nsenter", "--target", fmt.Sprint(h.pid), "--all", "timeout", fmt.Sprint(limit.Seconds()), "bash", "-euo", "pipefail", "-c", script)
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/opt/kubernetes/bin", "HOME=/root", "KUBECONFIG=/root/admin.kubeconfig"}
	out, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(out)), err
}

// run runs a script as root on the host. An error fails the test.
func (h host) run(script string) string {
	h.t.Helper()
	out, err := h.try(script)
	if err != nil {
		h.t.Fatalf("%s\n%v\n%s", script, err, out)
	}
	return out
}

// await runs a script until it succeeds.
func (h host) await(script string) string {
	h.t.Helper()
	for start := time.Now(); time.Since(start) < controlplane.Patience; time.Sleep(300 * time.Millisecond) {
		if out, err := h.try(script); err == nil {
			return out
		}
	}
	return h.run(script)
}

// expect awaits a script whose output has want in it.
func (h host) expect(script, want string) {
	h.t.Helper()
	h.await("out=$(" + script + " 2>&1 || true); echo \"$out\"; [[ $out == *'" + want + "'* ]]")
}

func (h host) mainPID(unit string) string {
	return h.run("systemctl show --property MainPID --value " + unit)
}

func (h host) awaitReadyAgent() {
	h.t.Helper()
	h.expect("systemctl show --property StatusText certrotor", "the certificates are valid")
}

func (h host) write(path string, parts ...[]byte) {
	path = fmt.Sprintf("/proc/%d/root%s", h.pid, path)
	testpki.Must(0, os.MkdirAll(filepath.Dir(path), 0o755))
	testpki.Must(0, os.WriteFile(path, slices.Concat(parts...), 0o644))
}

// upload copies the one file that matches pattern.
func (h host) upload(pattern, path string) {
	h.write(path, testpki.Must(os.ReadFile(only(h.t, pattern))))
}

// unpackArchive leaves a release's files in /root/release.
func (h host) unpackArchive() {
	h.upload(archive, "/tmp/archive")
	h.run("mkdir /root/release; tar -xf /tmp/archive -C /root/release --strip-components 1")
}

// manual returns the commands under a heading of a page in docs.
func manual(page, heading string) (script string) {
	_, section, _ := strings.Cut(string(testfiles.Read("../../docs/"+page+".md")), "## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n##")
	for _, rest := range strings.Split(section, "```sh\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		script += block
	}
	if script == "" {
		panic(page + ".md has no commands under " + heading)
	}
	return script
}

func only(t *testing.T, pattern string) string {
	t.Helper()
	found, _ := filepath.Glob(pattern)
	if len(found) != 1 {
		t.Fatalf("%q matches %q; run: make e2e-node", pattern, found)
	}
	return found[0]
}

// local runs a program outside the host.
func local(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, args, err, out)
	}
	return string(out)
}
