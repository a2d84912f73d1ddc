package pemfile_test

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func block(label string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: label, Bytes: der}))
}

func utf16(order unicode.Endianness, mark unicode.BOMPolicy, text string) string {
	return testpki.Must(unicode.UTF16(order, mark).NewEncoder().String(text))
}

func encoded(contents pemfile.Contents) (text string) {
	for _, cert := range contents.Certificates {
		text += string(pemfile.EncodeCertificates(cert.Raw))
	}
	return text
}

// forms returns two certificates as people save them.
func forms(a, b string) map[string]string {
	return map[string]string{
		"plain":             a + b,
		"CRLF":              strings.ReplaceAll(a+b, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(a+b, "\n", "\r"),
		"one line":          strings.ReplaceAll(a+b, "\n", " "),
		"joined in a line":  strings.TrimSpace(a) + strings.TrimSpace(b),
		"indented":          "  " + strings.ReplaceAll(a+b, "\n", " \n  "),
		"text around":       "Bag Attributes\nsubject=CN = a\n" + a + "----- Begin of our CAs -----\n" + strings.Repeat("-", 70) + "\n" + b + "The end\n",
		"commented out":     a + "# " + strings.ReplaceAll(a, "\n", "\n# ") + "\n" + b,
		"Latin-1 remark":    "# M\xfcller\n" + a + b,
		"UTF-8 marks":       "\ufeff" + a + "\ufeff" + b,
		"UTF-16 LE":         utf16(unicode.LittleEndian, unicode.UseBOM, a+b),
		"UTF-16 BE":         utf16(unicode.BigEndian, unicode.UseBOM, a+b),
		"old label":         strings.ReplaceAll(a, "CERTIFICATE", "X509 CERTIFICATE") + b,
		"with other blocks": a + block("X509 CRL", []byte("list")) + block("DH PARAMETERS", []byte("prime")) + b,
	}
}

func TestParseReadsFilesAsPeopleSaveThem(t *testing.T) {
	a, b := string(testpki.NewCA("a").Cert), string(testpki.NewCA("b").Cert)
	for name, text := range forms(a, b) {
		if contents, err := pemfile.Parse([]byte(text)); err != nil || encoded(contents) != a+b {
			t.Errorf("%s: %d certificates, %v", name, len(contents.Certificates), err)
		}
	}
}

func TestParseReadsEachKindOfKey(t *testing.T) {
	ec, rs := testpki.NewKey().(*ecdsa.PrivateKey), testpki.Must(rsa.GenerateKey(rand.Reader, 2048))
	_, ed, _ := ed25519.GenerateKey(nil)
	sec1 := block("EC PRIVATE KEY", testpki.Must(x509.MarshalECPrivateKey(ec)))
	for text, want := range map[string]crypto.Signer{
		sec1: ec, block("EC PARAMETERS", []byte("curve")) + sec1: ec, block("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(rs)): rs,
		string(testpki.Must(pemfile.EncodeKey(ec))): ec, string(testpki.Must(pemfile.EncodeKey(rs))): rs, string(testpki.Must(pemfile.EncodeKey(ed))): ed,
	} {
		if got, err := pemfile.Parse([]byte(text)); err != nil || len(got.Keys) != 1 || !pemfile.SameKey(got.Keys[0].Public(), want.Public()) {
			t.Errorf("%.30s: %v", text, err)
		}
	}
}

func TestParseNamesForeignFormats(t *testing.T) {
	ca := testpki.NewCA("ca")
	legacy := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Headers: map[string]string{"Proc-Type": "4,ENCRYPTED"}, Bytes: []byte("x")})
	for text, want := range map[string]string{
		string(ca.TLS.Leaf.Raw): "openssl x509 -inform DER",
		string(testpki.Must(x509.MarshalPKCS8PrivateKey(ca.TLS.PrivateKey))): "openssl pkey",
		string(legacy): "is encrypted",
		block("ENCRYPTED PRIVATE KEY", []byte("x")):   "is encrypted",
		block("OPENSSH PRIVATE KEY", []byte("x")):     "ssh-keygen",
		block("PKCS7", []byte("x")):                   "PKCS #7",
		block("TRUSTED CERTIFICATE", ca.TLS.Leaf.Raw): "trust settings",
		strings.Repeat("\n", pemfile.MaxSize+1):       "4 MiB",
	} {
		if _, err := pemfile.Parse([]byte(text)); !pemfile.IsForeign(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestParseBundlePassesOverKeys(t *testing.T) {
	ca := testpki.NewCA("ca")
	keys := string(ca.Key) + block("ENCRYPTED PRIVATE KEY", []byte("x"))
	got, err := pemfile.ParseBundle([]byte(" # ours \n\n" + keys + string(ca.Cert)))
	if err != nil || encoded(got) != string(ca.Cert) || len(got.Keys) != 0 || got.Skipped != 2 || strings.Join(got.Text, "|") != "# ours" {
		t.Errorf("%v: %+v", err, got)
	}
	for _, text := range []string{"", "\n", keys, utf16(unicode.LittleEndian, unicode.IgnoreBOM, string(ca.Cert))} {
		if _, err := pemfile.ParseBundle([]byte(text)); err == nil || pemfile.IsForeign(err) {
			t.Errorf("%.20q: %v", text, err)
		}
	}
}

func TestNoDamageLosesACertificateSilently(t *testing.T) {
	a, b := string(testpki.NewCA("a").Cert), string(testpki.NewCA("b").Cert)
	check := func(text string) {
		t.Helper()
		if got, err := pemfile.ParseBundle([]byte(text)); err == nil && len(got.Certificates) != 2 && got.LeftOut == nil {
			t.Fatalf("%d certificates in:\n%s", len(got.Certificates), text)
		}
	}
	for i := 1; i < len(b); i++ {
		// Cut short, without its start, and with one byte lost or changed.
		for _, damaged := range []string{b[:i], b[min(i, len(b)-26):], b[:i-1] + "#" + b[i:], b[:i-1] + b[i:], b[:i-1] + "x" + b[i:], b[:i-1] + "\n" + b[i:]} {
			check(a + damaged)
			check(damaged + a)
		}
	}
	for _, edit := range [][2]string{
		{"-----", "—–"}, {"-----", "----"}, {"-----", ""}, {" ", "\u00a0"}, {" ", ""}, {"\n", `\n`}, {"\n", "\n> "},
		{"CERTIFICATE", "CERTIFICATES"}, {"CERTIFICATE", "CERT"}, {"CERTIFICATE", "CA CERTIFICATE"},
	} {
		check(a + strings.ReplaceAll(b, edit[0], edit[1]))
	}
}

func FuzzParse(f *testing.F) {
	a, b := testpki.NewCA("a"), testpki.NewCA("b")
	for _, text := range forms(string(a.Cert), string(b.Cert)+string(b.Key)) {
		f.Add([]byte(text))
	}
	f.Add(a.TLS.Leaf.Raw)
	f.Fuzz(func(t *testing.T, data []byte) {
		contents, err := pemfile.Parse(data)
		if err != nil {
			quoted := func(word string) bool { return len(word) >= 24 && strings.Contains(err.Error(), word) }
			_, isKeyError := errors.AsType[*pemfile.KeyError](err)
			if _, ok := errors.AsType[*pemfile.FormatError](err); !ok && !isKeyError || slices.ContainsFunc(strings.Fields(string(data)), quoted) {
				t.Fatalf("the error is of the wrong type, or quotes the input: %v", err)
			}
			return
		}
		text := encoded(contents)
		if again, err := pemfile.Parse([]byte(text)); err != nil || encoded(again) != text {
			t.Fatalf("what was read cannot be read again: %v", err)
		}
		// Behind a UTF-16 mark, the same bytes are other text.
		if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
			return
		}
		for found, rest := pem.Decode(data); found != nil; found, rest = pem.Decode(rest) {
			if found.Type == "CERTIFICATE" && !strings.Contains(text, block(found.Type, found.Bytes)) {
				t.Fatal("a certificate that encoding/pem finds was lost")
			}
		}
	})
}
