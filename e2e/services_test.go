//go:build e2e && linux

package e2e

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

// A serviceHost is a folder that the servers' user can reach. PostgreSQL does not run as root.
type serviceHost struct {
	t     *testing.T
	dir   string
	owner *user.User
}

func newServiceHost(t *testing.T) serviceHost {
	h := serviceHost{t, testpki.Must(os.MkdirTemp("", "certrotor-services")), testpki.Must(user.Current())}
	t.Cleanup(func() { _ = os.RemoveAll(h.dir) })
	if os.Geteuid() == 0 {
		h.owner = testpki.Must(user.Lookup("nobody"))
	}
	check(t, os.Chown(h.dir, testpki.Must(strconv.Atoi(h.owner.Uid)), -1))
	check(t, os.Chmod(h.dir, 0o755))
	return h
}

func (h serviceHost) command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(program, args...)
	if cmd.Dir = h.dir; os.Geteuid() == 0 {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(testpki.Must(strconv.Atoi(h.owner.Uid)))}}
	}
	return cmd
}

// settings writes a block of docs/signer.md to a file, with this host's folder.
func (h serviceHost) settings(language, file string, replacements ...string) string {
	text := strings.NewReplacer(append(replacements, "/var/lib/certrotor", h.dir)...).Replace(codeBlocks("../docs/signer.md", language)[0])
	check(h.t, os.WriteFile(filepath.Join(h.dir, file), []byte(text), 0o644))
	return filepath.Join(h.dir, file)
}

func (h serviceHost) startPostgreSQL(port string) {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin")
	if len(found) == 0 {
		h.t.Fatal("install postgresql")
	}
	if out, err := h.command(found[0]+"/initdb", "--no-sync", "--username", "app", "data").CombinedOutput(); err != nil {
		h.t.Fatalf("%v\n%s", err, out)
	}
	h.settings("ini", "data/postgresql.auto.conf")
	h.settings("hba", "data/pg_hba.conf")
	h.settings("ident", "data/pg_ident.conf")
	server := controlplane.StartProcess(h.t, h.command(found[0]+"/postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", h.dir))
	h.t.Cleanup(func() { server.Terminate() })
	controlplane.Await(h.t, "PostgreSQL", func() bool { return strings.Contains(server.Log(), "ready to accept connections") })
}

// The CA lasts 90 s, so the next one is published after 60 s, signs after 75 s, and is alone after 90 s.
func TestRealServicesOutlastTheirCertificatesAndTheirCA(t *testing.T) {
	const name = "node-1.db.example.com"
	r, h := newSignerRig(t), newServiceHost(t)
	for range 2 {
		r.launch("--ca-lifetime=90s", "--max-lifetime=15s")
	}
	testfiles.Write(h.dir+"/password", []byte("changeit\n"))
	entry := fmt.Sprintf(`signer: %s, dns: %s, threshold: 0.5, out-ca: "%s", out-owner: %s, kubeconfig: %s`, customSigner, name, signerBundle, h.owner.Username, r.node)
	testfiles.Write(h.dir+"/config.yaml", []byte(strings.NewReplacer("ENTRY", entry, "DIR", h.dir).Replace(`
cert-dir: DIR/store
certificates:
- {ENTRY, name: db, usage: server auth, out-dir: DIR/db, pid-file: DIR/data/postmaster.pid}
- {ENTRY, name: proxy, usage: server auth, out-dir: DIR/proxy, out-format: combined, pid-file: DIR/haproxy.pid, signal: USR2}
- {ENTRY, name: client, usage: client auth, common-name: `+name+`, out-dir: DIR/client, out-format: pkcs12, out-password-file: DIR/password}`)))
	start(t, "agent", "--config", h.dir+"/config.yaml")
	controlplane.Await(t, "the files", func() bool {
		return disk.Exists(h.dir+"/db/ca.crt") && disk.Exists(h.dir+"/proxy/tls-combined.pem") && disk.Exists(h.dir+"/client/truststore.p12")
	})
	firstCA := testpki.Must(pemfile.Load(h.dir + "/db/ca.crt")).Certificates[0]

	_, dbPort, _ := net.SplitHostPort(controlplane.FreeAddr())
	_, proxyPort, _ := net.SplitHostPort(controlplane.FreeAddr())
	h.startPostgreSQL(dbPort)
	proxy := controlplane.StartProcess(t, h.command("/usr/sbin/haproxy", "-W", "-p", "haproxy.pid", "-f", h.settings("haproxy", "haproxy.cfg", ":8443", "127.0.0.1:"+proxyPort)))
	t.Cleanup(func() { proxy.Terminate() })
	controlplane.Await(t, "HAProxy", func() bool { return strings.Contains(proxy.Log(), "Loading success") })
	java := controlplane.StartProcess(t, exec.Command("java", "-XX:TieredStopAtLevel=1", "testdata/Client.java", h.dir+"/client", "changeit", name, proxyPort))

	queries, serials := 0, map[string]bool{}
	for end := time.Now().Add(3 * time.Minute); time.Now().Before(firstCA.NotAfter.Add(8*time.Second)) && time.Now().Before(end); time.Sleep(200 * time.Millisecond) {
		// libpq opens the certificate and the key one after the other, so it is given one version of them.
		version := testpki.Must(filepath.EvalSymlinks(h.dir + "/client/..data"))
		out, err := h.command("psql", "--no-psqlrc", "--tuples-only", "--command", "select client_serial from pg_stat_ssl where pid = pg_backend_pid()", fmt.Sprintf(
			"host=%s hostaddr=127.0.0.1 port=%s user=app dbname=postgres sslmode=verify-full sslrootcert=%[3]s/ca.crt sslcert=%[3]s/tls.crt sslkey=%[3]s/tls.key", name, dbPort, version)).CombinedOutput()
		if queries++; err != nil {
			t.Fatalf("query %d: %v\n%s", queries, err, out)
		}
		serials[string(out)] = true
	}
	const answer = "HTTP/1.1 200 OK\n"
	calls := strings.ReplaceAll(java.Log(), "HTTP/1.0", "HTTP/1.1")
	if failures := strings.ReplaceAll(calls, answer, ""); strings.Contains(failures, "\n") || strings.Count(calls, answer) < 50 {
		t.Errorf("%d calls from Java succeeded, and these failed:\n%.2000s", strings.Count(calls, answer), failures)
	}
	if cas := testpki.Must(pemfile.Load(h.dir + "/db/ca.crt")).Certificates; len(cas) != 1 || cas[0].Equal(firstCA) || len(serials) < 4 {
		t.Errorf("after %d client certificates the bundle has %d CAs, or still the first", len(serials), len(cas))
	}
	t.Logf("%d queries with %d client certificates, and %d calls from Java", queries, len(serials), strings.Count(calls, answer))
}
