package main

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/test/controlplane"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"certrotor": main}) }

// TestScripts gives each script a fake cluster on loopback, kubeconfigs named
// bootstrap and admin, and the free addresses $ADDR and $METRICS.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script", RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			cluster := fake.New(fake.Config{Decide: fake.ApproveAll})
			cluster.SetAddresses("n1", "localhost")
			server := cluster.Serve(testpki.Must(net.Listen("tcp", "127.0.0.1:0")))
			env.Defer(server.Close)
			env.Values[clusterKey{}], env.Values[serverKey{}] = cluster, server
			testfiles.Write(env.WorkDir+"/admin", server.AdminKubeconfig())
			env.Setenv("ADDR", controlplane.FreeAddr())
			env.Setenv("METRICS", controlplane.FreeAddr())
			env.Setenv("GID", fmt.Sprint(os.Getgid()))
			return os.WriteFile(env.WorkDir+"/bootstrap", server.BootstrapKubeconfig(), 0o600)
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"cluster": clusterCommand, "await": awaitCommand, "exits": exitsCommand, "get": getCommand, "pair": pairCommand,
			"expand": expandCommand, "crowd": crowdCommand,
		},
	})
}

type (
	clusterKey struct{}
	serverKey  struct{}
)

// clusterCommand is "cluster addresses NAME...", "cluster requests|proofs COUNT", "cluster last-request", or "cluster MODE".
func clusterCommand(ts *testscript.TestScript, _ bool, args []string) {
	cluster := ts.Value(clusterKey{}).(*fake.Cluster)
	switch args[0] {
	case "addresses":
		cluster.SetAddresses("n1", args[1:]...)
	case "requests":
		if got := fmt.Sprint(len(cluster.Requests())); got != args[1] {
			ts.Fatalf("%s requests", got)
		}
	case "proofs":
		proven := slices.DeleteFunc(cluster.Requests(), func(request *certv1.CertificateSigningRequest) bool {
			_, err := hostkey.Verify(request)
			return err != nil
		})
		if got := fmt.Sprint(len(proven)); got != args[1] {
			ts.Fatalf("%s proofs", got)
		}
	case "last-request":
		request := slices.MaxFunc(cluster.Requests(), func(a, b *certv1.CertificateSigningRequest) int {
			return testpki.Must(strconv.Atoi(a.ResourceVersion)) - testpki.Must(strconv.Atoi(b.ResourceVersion))
		})
		_, _ = fmt.Fprintln(ts.Stdout(), request.Name, request.Labels, request.Annotations, request.Spec.Usages)
	case "bundle":
		ts.Check(os.WriteFile(ts.MkAbs(args[1]), cluster.CABundle(), 0o600))
	case "add-ca":
		ts.Check(os.WriteFile(ts.MkAbs(args[1]), cluster.AddCA(), 0o600))
		ts.Check(os.WriteFile(ts.MkAbs("admin"), ts.Value(serverKey{}).(*fake.Server).AdminKubeconfig(), 0o600))
	case "switch-ca":
		cluster.SwitchCA()
	case "approves":
		cluster.Configure(fake.Config{Decide: fake.ApproveAll})
		eachUndecided(cluster, func(name string) { ts.Check(cluster.Approve(name)) })
	case "denies":
		cluster.Configure(fake.Config{Decide: fake.DenyAll})
		eachUndecided(cluster, func(name string) { ts.Check(cluster.Deny(name, "not \x1b[31mthis\nnode")) })
	case "waits":
		cluster.Configure(fake.Config{})
	case "never-signs":
		cluster.Configure(fake.Config{Decide: fake.ApproveAll, SignerDown: true})
	case "fails":
		cluster.Configure(fake.Config{Fault: func(fake.Call) error { return io.ErrUnexpectedEOF }})
	default:
		ts.Fatalf("unknown mode")
	}
}

func eachUndecided(cluster *fake.Cluster, do func(name string)) {
	for _, request := range cluster.Requests() {
		if isUndecided(request) {
			do(request.Name)
		}
	}
}

func isUndecided(request *certv1.CertificateSigningRequest) bool {
	return len(request.Status.Conditions) == 0
}

func eventually(ts *testscript.TestScript, want string, try func() string) {
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		if got := try(); strings.Contains(got, want) {
			return
		} else if time.Since(start) > time.Minute {
			ts.Fatalf("still no %q in %q", want, got)
		}
	}
}

// awaitCommand is "await TEXT PROGRAM ARG...": it runs the program until that prints the text.
func awaitCommand(ts *testscript.TestScript, _ bool, args []string) {
	eventually(ts, args[0], func() string { _ = ts.Exec(args[1], args[2:]...); return ts.ReadFile("stdout") })
}

// exitsCommand is "exits CODE PROGRAM ARG...".
func exitsCommand(ts *testscript.TestScript, _ bool, args []string) {
	if err := ts.Exec(args[1], args[2:]...); fmt.Sprint(err) != "exit status "+args[0] {
		ts.Fatalf("ended with %v", err)
	}
}

// getCommand is "get URL TEXT": it waits for the text in the status line or the body.
// HTTPS is verified for localhost against the cluster's CA.
func getCommand(ts *testscript.TestScript, _ bool, args []string) {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{
		RootCAs: ts.Value(clusterKey{}).(*fake.Cluster).Roots(), ServerName: "localhost",
	}}}
	eventually(ts, args[1], func() string {
		response, err := client.Get(args[0])
		if err != nil {
			return err.Error()
		}
		defer func() { _ = response.Body.Close() }()
		body, _ := io.ReadAll(response.Body)
		return response.Status + "\n" + string(body)
	})
}

// expandCommand is "expand FROM TO": it copies a file, with its variables filled in.
func expandCommand(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(os.Expand(ts.ReadFile(args[0]), ts.Getenv)), 0o600))
}

// pairCommand is "pair FILE FROM TO": it writes a certificate and its key, valid between two offsets from now.
func pairCommand(ts *testscript.TestScript, _ bool, args []string) {
	pair := testpki.NewCA("ca").Leaf(testpki.Valid(testpki.Must(time.ParseDuration(args[1])), testpki.Must(time.ParseDuration(args[2]))))
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), append(pair.Cert, pair.Key...), 0o600))
}

// crowdCommand is "crowd FILE COUNT": it writes a pair after that many other keys.
func crowdCommand(ts *testscript.TestScript, _ bool, args []string) {
	pair, other := testpki.NewCA("ca").Leaf(), testpki.NewCA("other")
	count := testpki.Must(strconv.Atoi(args[1]))
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), slices.Concat(bytes.Repeat(other.Key, count), pair.Cert, pair.Key), 0o600))
}
