package pemfile_test

import (
	"encoding/base64"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestARootThatGoRefusesIsNamedAndLeftOut(t *testing.T) {
	odd, good := testpki.OddRoot("odd\x1b"), testpki.NewCA("good")
	got, err := pemfile.ParseBundle(slices.Concat([]byte("\n"), odd, good.Cert))
	if err != nil || encoded(got) != string(good.Cert) || !strings.Contains(fmt.Sprint(got.LeftOut), `line 2: Go cannot parse the certificate "CN=odd\x1b": x509: negative serial`) {
		t.Errorf("%v, and left out: %v", err, got.LeftOut)
	}
	if _, err := pemfile.ParseBundle(odd); !strings.Contains(fmt.Sprint(err), "CN=odd") {
		t.Errorf("alone: %v", err)
	}
	if _, err := pemfile.Parse(slices.Concat(good.Cert, odd, good.Key)); !strings.Contains(fmt.Sprint(err), "CN=odd") {
		t.Errorf("in a chain: %v", err)
	}
	if got, _ := pemfile.ParseBundle(append(slices.Repeat(odd, 25), good.Cert...)); !strings.HasSuffix(fmt.Sprint(got.LeftOut), "and 15 more") {
		t.Errorf("25 of them: %v", got.LeftOut)
	}
}

func TestAPartThatCannotBeReadRefusesTheBundle(t *testing.T) {
	second := testpki.NewCA("b")
	a, b, der := string(testpki.NewCA("a").Cert), string(second.Cert), string(second.TLS.Leaf.Raw)
	little, big := utf16(unicode.LittleEndian, unicode.UseBOM, a), utf16(unicode.BigEndian, unicode.UseBOM, b)
	lines := strings.SplitAfter(b, "\n")
	for text, want := range map[string]string{
		little + b:                       "another encoding",
		little + "\n" + b:                "another encoding",
		little + big:                     "another encoding",
		little + "\n" + little:           "another encoding",
		a + big:                          "another encoding",
		a + der:                          "is binary",
		der + a:                          "in DER",
		a + "\x00\x00\x00":               "never written",
		a + block("PKCS12", []byte("x")): "PKCS #12",
		a + base64.StdEncoding.EncodeToString(second.Cert): "base64 -d",
		a + strings.Join(slices.Delete(lines, 3, 4), ""):   "is damaged",
		a + block("CERTIFICATE", []byte(der+der)):          "is damaged",
		"\xfe\xed\xfe\xed\x00\x00\x00\x02":                 "is binary",
		"\x30\x80\x02\x01\x03\x30\x80\x00\x00":             "openssl pkcs12",
	} {
		if _, err := pemfile.ParseBundle([]byte(text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestWhatOpenSSLWritesInPlaceOfPEMIsNamed(t *testing.T) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	const pkcs7 = "cat a b >both; openssl crl2pkcs7 -nocrl -certfile both"
	for _, recipe := range []string{
		"for c in a b; do openssl x509 -in $c -trustout -addtrust serverAuth; done",
		"cat a; openssl x509 -in b -trustout",
		"for c in a b; do openssl x509 -in $c -outform DER; done",
		pkcs7,
		pkcs7 + " -outform DER",
		pkcs7 + " | sed s/PKCS7-/CERTIFICATE-/",
		pkcs7 + " | sed s/PKCS7-/CMS-/",
		pkcs7 + " | sed 's/PKCS7-/PKCS #7 SIGNED DATA-/'",
	} {
		dir := t.TempDir()
		shell := func(script string) {
			cmd := exec.Command("sh", "-c", script)
			cmd.Dir = dir
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Fatalf("%s: %v\n%s", script, err, out)
			}
		}
		testfiles.Write(filepath.Join(dir, "a"), a.Cert)
		testfiles.Write(filepath.Join(dir, "b"), b.Cert)
		shell("(" + recipe + ") >FILE")
		_, err := pemfile.ParseBundle(testfiles.Read(filepath.Join(dir, "FILE")))
		if !pemfile.IsForeign(err) || !strings.Contains(err.Error(), "openssl ") {
			t.Errorf("%s: %v", recipe, err)
		}
	}
}

func BenchmarkPairOfAHugeFile(b *testing.B) {
	ca := testpki.NewCA("ca")
	file := slices.Concat(slices.Repeat(ca.Cert, 3000), slices.Repeat(ca.Leaf().Key, 9000))
	for b.Loop() {
		if _, err := testpki.Must(pemfile.Parse(file)).Pair(); err == nil {
			b.Fatal("a key matched")
		}
	}
}
