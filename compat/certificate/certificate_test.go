package certificate_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/certrotor/certrotor/compat/certificate"
	"github.com/certrotor/certrotor/fake"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

// exported maps each name, field and method of a compiled package to its type, without the names of parameters.
func exported(path string) map[string]string {
	pkg := testpki.Must(importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(strings.TrimSpace(string(testpki.Must(exec.Command("go", "list", "-export", "-f", "{{.Export}}", path).Output()))))
	}).Import(path))
	api := map[string]string{}
	var describe func(name string, t types.Type)
	describeAll := func(prefix string, tuple *types.Tuple) {
		api[prefix] = fmt.Sprint(tuple.Len())
		for i := range tuple.Len() {
			describe(fmt.Sprint(prefix, i), tuple.At(i).Type())
		}
	}
	describe = func(name string, t types.Type) {
		switch t := types.Unalias(t).(type) {
		case *types.Signature:
			describeAll(name+" parameter ", t.Params())
			describeAll(name+" result ", t.Results())
		case *types.Struct:
			for field := range t.Fields() {
				describe(name+"."+field.Name(), field.Type())
			}
		case *types.Interface:
			api[name] = fmt.Sprint(t.NumMethods(), " methods")
			for method := range t.Methods() {
				describe(name+"."+method.Name(), method.Type())
			}
		default:
			api[name] = strings.ReplaceAll(types.TypeString(t, types.RelativeTo(pkg)), "k8s.io/client-go/util/certificate.", "")
		}
	}
	for _, name := range pkg.Scope().Names() {
		if object := pkg.Scope().Lookup(name); object.Exported() {
			describe(name, object.Type().Underlying())
		}
	}
	return api
}

func TestHasAllOfClientGosAPI(t *testing.T) {
	ours, theirs := exported("github.com/certrotor/certrotor/compat/certificate"), exported("k8s.io/client-go/util/certificate")
	if theirs["Config.SignerName"] != "string" {
		t.Fatalf("client-go's API reads as %v", theirs)
	}
	for name, want := range theirs {
		if ours[name] != want {
			t.Errorf("%s is %q, want %q", name, ours[name], want)
		}
	}
}

func TestGenerateKeyDecidesTheUsagesAndIsTriedAgain(t *testing.T) {
	t.Parallel()
	p, key := newProgram(t, libraries["certrotor"]), testpki.Must(rsa.GenerateKey(rand.Reader, 2048))
	var calls atomic.Int32
	p.GenerateKey = func() (crypto.Signer, error) {
		switch calls.Add(1) {
		case 1:
			return nil, errors.New("no entropy")
		case 2:
			return ecdsa.GenerateKey(elliptic.P224(), rand.Reader)
		}
		return key, nil
	}
	p.open().Start()
	p.awaitCertificate("a.test")
	p.want("the key and the calls", fmt.Sprint(key.PublicKey.Equal(p.Current().Leaf.PublicKey), calls.Load()), "true 3")
	p.want("the usages", fmt.Sprint(p.cluster.Requests()[0].Spec.Usages), "[digital signature key encipherment client auth]")
	p.locked(func() { p.want("failures", fmt.Sprint(p.failures, p.log.Count("at least 256")), "2 1") })
}

func TestRestartResumesTheRequestAndDamageIsPassedOver(t *testing.T) {
	t.Parallel()
	p, dir := newProgram(t, libraries["certrotor"]), t.TempDir()
	files := testpki.Must(certificate.NewFileStore("agent", dir, dir, "", ""))
	testpki.Must(0, os.WriteFile(files.CurrentPath(), nil, 0o600))
	p.CertificateStore = faultyStore{files, new(daemon)}
	p.cluster.Configure(fake.Config{})
	p.open().Start()
	testrun.Await(t, "a request", func() bool { return len(p.cluster.Requests()) > 0 })
	p.Stop()
	p.open().Start()
	testpki.Must(0, p.cluster.Approve(p.requestsAtRest()[0].Name))
	p.awaitCertificate("a.test")
	p.want("requests", fmt.Sprint(len(p.requestsAtRest())), "1")
}

func TestStoredBootstrapPairIsStillReplaced(t *testing.T) {
	t.Parallel()
	p := newProgram(t, libraries["certrotor"])
	p.stored = testpki.NewCA("ca").Leaf(func(c *x509.Certificate) {
		c.Subject, c.DNSNames, c.IPAddresses = p.Template.Subject, p.Template.DNSNames, nil
	})
	p.BootstrapCertificatePEM, p.BootstrapKeyPEM = p.stored.Cert, p.stored.Key
	p.open().Start()
	p.await("another pair in the store", func() bool { return !bytes.Equal(p.stored.Cert, p.BootstrapCertificatePEM) })
}

func TestPlainKlogGetsTheNameAndNothingButFailures(t *testing.T) {
	var log testrun.Log
	defer klog.CaptureState().Restore()
	klog.LogToStderr(false)
	klog.SetOutput(io.Discard)
	klog.SetOutputBySeverity("INFO", &log)
	p := newProgram(t, libraries["certrotor"])
	p.Ctx, p.Name = nil, "tunnel"
	rotate := p.open().Manager.(interface{ RotateCerts() (bool, error) }).RotateCerts
	testpki.Must(rotate())
	klog.Flush()
	p.want("lines for an issuance", fmt.Sprint(log.Count("\n")), "0")
	p.cluster.Configure(fake.Config{Decide: fake.DenyAll})
	testpki.Must(rotate())
	klog.Flush()
	p.want("lines for a denial", fmt.Sprint(log.Count("\n"), log.Count("was denied"), log.Count(`logger="tunnel"`)), "1 1 1")
}

func TestCurrentMendsTheFile(t *testing.T) {
	for name, damage := range map[string]func(path string) error{
		"truncated":     func(path string) error { return os.Truncate(path, 0) },
		"half switched": func(path string) error { return os.Rename(path, strings.Replace(path, "-current", "-updated", 1)) },
		"from another mount": func(path string) error {
			target := testpki.Must(os.Readlink(path))
			return errors.Join(os.Remove(path), os.Symlink("/elsewhere/"+target, path))
		},
	} {
		dir, ca := t.TempDir(), testpki.NewCA("ca")
		files := testpki.Must(certificate.NewFileStore("agent", dir, dir, "", ""))
		for _, pair := range []testpki.Pair{ca.Leaf(), ca.Leaf()} {
			testpki.Must(files.Update(pair.Cert, pair.Key))
		}
		testpki.Must(0, damage(files.CurrentPath()))
		current := testpki.Must(files.Current())
		if stored, err := loadValid(files.CurrentPath()); err != nil || !stored.Leaf.Equal(current.Leaf) {
			t.Errorf("%s: the file does not hold the pair: %v", name, err)
		}
	}
}

func TestServerHealthyAgreesAfterEachStatus(t *testing.T) {
	t.Parallel()
	for _, code := range []int{400, 401, 403, 404, 422, 429, 500, 503, 504} {
		healthy := map[string]bool{}
		for name, lib := range libraries {
			p := newProgram(t, lib)
			p.cluster.Configure(fake.Config{Fault: func(fake.Call) error {
				return apierrors.NewGenericServerResponse(code, "post", schema.GroupResource{}, "", "no", 0, false)
			}})
			testpki.Must(p.open().Manager.(interface{ RotateCerts() (bool, error) }).RotateCerts())
			healthy[name] = p.ServerHealthy()
		}
		if healthy["certrotor"] != healthy["client-go"] {
			t.Errorf("after %d: %v", code, healthy)
		}
	}
}
