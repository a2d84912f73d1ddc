//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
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

func TestReadmeExampleBuildsInAnotherModule(t *testing.T) {
	dir, root := t.TempDir(), testpki.Must(filepath.Abs(".."))
	const module = "github.com/certrotor/certrotor"
	testfiles.Write(dir+"/main.go", []byte(codeBlocks("../README.md", "go")[0]))
	testfiles.Write(dir+"/go.mod", fmt.Appendf(nil, "module example.com/agent\ngo 1.26.0\nrequire %s v0.0.0\nreplace %[1]s => %q\n", module, root))
	testfiles.Write(dir+"/go.sum", testfiles.Read("../go.sum"))
	cmd := exec.Command("go", "build", "-mod=mod", "-o", os.DevNull, ".")
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
