//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// codeBlocks returns the fenced blocks of one language in a Markdown file.
func codeBlocks(path, language string) (blocks []string) {
	for _, rest := range strings.Split(string(testfiles.Read(path)), "\n```"+language+"\n")[1:] {
		block, _, _ := strings.Cut(rest, "\n```\n")
		blocks = append(blocks, block+"\n")
	}
	return blocks
}

// TestGuide runs the guide's commands as they stand. Only its first block, the reader's own values, is replaced.
func TestGuide(t *testing.T) {
	cluster, dir := controlplane.Start(t, controlplane.Options{}), t.TempDir()
	check(t, os.CopyFS(dir+"/deploy", os.DirFS("../deploy")))
	_, port, _ := net.SplitHostPort(controlplane.FreeAddr())
	script := "NODE=node-1 NODE_IP=127.0.0.2 NODE_CIDR=127.0.0.0/24 PORT=" + port + "\n" + strings.Join(codeBlocks("../docs/guide.md", "sh")[1:], "")

	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	log := testpki.Must(os.Create(filepath.Join(dir, "output")))
	defer func() { _ = log.Close() }()
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", script)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = dir, log, log, &syscall.SysProcAttr{Setpgid: true}
	cmd.Env = append(os.Environ(), "HOME="+dir, "KUBECONFIG="+cluster.AdminKubeconfig,
		fmt.Sprintf("PATH=%s:%s:%s:/usr/sbin", filepath.Dir(binary), cluster.Bin, os.Getenv("PATH")))
	check(t, cmd.Start())
	defer func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }()
	err := cmd.Wait()

	output, serials := string(testfiles.Read(log.Name())), []string{}
	for line := range strings.Lines(output) {
		if strings.HasPrefix(line, "serial=") {
			serials = append(serials, line)
		}
	}
	if err != nil || len(serials) != 2 || serials[0] == serials[1] || strings.Count(output, "hello from node-1\n") != 2 {
		t.Errorf("the guide ended with %v, and nginx served %q:\n%s", err, serials, output)
	}
}

// TestLibraryTutorial runs in a module beside the clone, where it also builds the README's function.
func TestLibraryTutorial(t *testing.T) {
	dir := t.TempDir()
	check(t, os.Symlink(testpki.Must(filepath.Abs("..")), dir+"/certrotor"))
	check(t, os.Mkdir(dir+"/db", 0o755))
	program := codeBlocks("../docs/library.md", "go")[0]
	testfiles.Write(dir+"/db/main.go", []byte(program))
	testfiles.Write(dir+"/db/readme.go", []byte(`package main
		import ("context"; "crypto/tls"; "net/http"; certv1 "k8s.io/api/certificates/v1"; "k8s.io/client-go/kubernetes"
		"github.com/certrotor/certrotor/csr"; "github.com/certrotor/certrotor/manager"; "github.com/certrotor/certrotor/store")
		`+codeBlocks("../README.md", "go")[0]))
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", codeBlocks("../docs/library.md", "sh")[0])
	cmd.Dir = dir + "/db"
	out, err := cmd.CombinedOutput()
	if serials := regexp.MustCompile(`(?m)^serial \d+ for \[db.example.com\]$`).FindAllString(string(out), -1); err != nil || len(serials) != 2 || serials[0] != serials[1] {
		t.Errorf("%v\n%s", err, out)
	}
}

// TestRunbooksForHosts wants each line that the page shows.
func TestRunbooksForHosts(t *testing.T) {
	r, dir := newHostsRig(t), t.TempDir()
	r.SetAddresses("worker-1", "worker-1")
	r.hosts("add", "worker-1", r.newHost().publicKey)
	testfiles.Write(dir+"/new.pub", testfiles.Read(r.newHost().publicKey))
	scripts, outputs := codeBlocks("../docs/runbooks.md", "sh")[1:], codeBlocks("../docs/runbooks.md", "text")
	for i, script := range scripts {
		cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
		cmd.Dir, cmd.Env = dir, []string{"KUBECONFIG=" + r.AdminKubeconfig, "PATH=" + filepath.Dir(binary)}
		out, err := cmd.CombinedOutput()
		if want := strings.ReplaceAll(regexp.QuoteMeta(outputs[i]), `\.\.\.`, `.*`); err != nil || !regexp.MustCompile(want).Match(out) {
			t.Errorf("%s%v\n%s", script, err, out)
		}
	}
}
