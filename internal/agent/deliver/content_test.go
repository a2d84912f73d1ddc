package deliver_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/agent/deliver"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
)

type caSource struct{ latest.Value[[]byte] }

func (s *caSource) Bundle() []byte {
	if text := s.Load(); text != nil {
		return *text
	}
	return nil
}

func TestAllFormatsFollowTheCAsAndThePassword(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, private, s, cas, hooks := t.TempDir(), t.TempDir(), new(source), new(caSource), 0
		read := func(name string) []byte { return testfiles.Read(filepath.Join(dir, name)) }
		config := deliver.Config{
			Source: s, Dir: dir, Mode: 0o600, CAs: cas, Combined: true, PasswordFile: private + "/password", Marker: private + "/marker", Timeout: time.Second,
			Logger: new(testrun.Log).Logger(), Hooks: []deliver.Hook{{Run: func(context.Context, []string) error { hooks++; return nil }}},
		}
		run := func(wantHooks int, change func()) {
			t.Helper()
			d := testpki.Must(deliver.New(config))
			defer d.Close()
			defer testrun.Start(t, d.Run)()
			synctest.Wait()
			change()
			time.Sleep(time.Minute)
			synctest.Wait()
			if err := d.Conditions().Err(health.Completion); hooks != wantHooks || (err == nil) != (hooks > 0) {
				t.Fatalf("the hook ran %d times, want %d: %v", hooks, wantHooks, err)
			}
		}
		testfiles.Write(config.PasswordFile, []byte("\ufefffirst\r\n"))
		pair, twins := s.rotate(), slices.Concat(testpki.NewCA("twin").Cert, testpki.NewCA("twin").Cert)
		run(0, func() {})
		run(1, func() { cas.Store(&pair.Cert) })
		run(2, func() { cas.Store(&twins) })
		cas.Store(nil) // A start without the API changes nothing.
		run(2, func() {})
		_, leaf, _, err := pkcs12.DecodeChain(read("keystore.p12"), "first")
		if err != nil || !leaf.Equal(pair.TLS.Leaf) || !bytes.Equal(read("ca.crt"), twins) || !bytes.Equal(read("tls-combined.pem"), slices.Concat(pair.Key, pair.Cert)) {
			t.Fatalf("the files disagree: %v", err)
		}
		for name, want := range map[string]os.FileMode{"tls.crt": 0o644, "ca.crt": 0o644, "truststore.p12": 0o644, "tls.key": 0o600, "keystore.p12": 0o600, "tls-combined.pem": 0o600} {
			if got := testpki.Must(os.Stat(filepath.Join(dir, name))).Mode(); got != want && disk.HasSymlinks {
				t.Errorf("%s has the mode %v", name, got)
			}
		}
		run(3, func() { testfiles.Write(config.PasswordFile, []byte("second")) })
		if trusted, err := pkcs12.DecodeTrustStore(read("truststore.p12"), "second"); len(trusted) != 2 {
			t.Errorf("the truststore has %d CAs: %v", len(trusted), err)
		}
		config.Combined = false
		run(4, func() {})
		if _, err := os.Lstat(filepath.Join(dir, "tls-combined.pem")); err == nil {
			t.Error("a format that is no longer wanted has left its file")
		}
	})
}

func TestAPasswordThatJavaWouldRefuseIsNamedButNotShown(t *testing.T) {
	for text, want := range map[string]string{"\n": "empty", "sesame \n": "space", "sesame\nopen\n": "one line", "sesamé": "ASCII"} {
		path := filepath.Join(t.TempDir(), "password")
		testfiles.Write(path, []byte(text))
		if _, err := deliver.New(deliver.Config{Dir: t.TempDir(), PasswordFile: path}); !strings.Contains(fmt.Sprint(err), want) || strings.Contains(fmt.Sprint(err), "sesam") {
			t.Errorf("%q gave %v", text, err)
		}
	}
}
