package kubeconfig_test

import (
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/test/testfiles"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func text(cluster, user string) []byte {
	return fmt.Appendf(nil, "clusters: [{name: c, cluster: {%s}}]\nusers: [{name: u, user: {%s}}]\n"+
		"contexts: [{name: x, context: {cluster: c, user: u}}]\ncurrent-context: x\n", cluster, user)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	ca := testpki.NewCA("ca")
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.TLS.PeerCertificates[0].Subject, " ", r.Header.Get("Authorization"))
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*ca.Leaf().TLS}, ClientAuth: tls.RequireAnyClientCert}
	server.StartTLS()
	defer server.Close()

	for name, save := range map[string]func([]byte) ([]byte, error){
		"clean":  func(data []byte) ([]byte, error) { return data, nil },
		"CRLF":   func(data []byte) ([]byte, error) { return []byte(strings.ReplaceAll(string(data), "\n", "\r\n")), nil },
		"UTF-8":  unicode.UTF8BOM.NewEncoder().Bytes,
		"UTF-16": unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes,
	} {
		t.Run(name, func(t *testing.T) {
			dir, client := t.TempDir(), ca.Leaf()
			write := func(name string, data []byte) { testfiles.Write(filepath.Join(dir, name), testpki.Must(save(data))) }
			write("config", text(`server: "`+server.URL+`", certificate-authority: ca`, "tokenFile: token, client-certificate: crt, client-key: key"))
			write("ca", ca.Cert)
			write("crt", client.Cert)
			write("key", client.Key)
			write("token", []byte("first\n"))
			config := testpki.Must(kubeconfig.Find(filepath.Join(dir, "config"), ""))

			caller := testpki.Must(rest.HTTPClientFor(config))
			for _, token := range []string{"first", "second"} {
				write("token", []byte(token+"\n"))
				if got := string(testpki.Must(io.ReadAll(testpki.Must(caller.Get(server.URL)).Body))); got != "CN=leaf Bearer "+token {
					t.Errorf("the server saw %q", got)
				}
			}
		})
	}
}

func TestAnOddRootIsLeftOutAndNamed(t *testing.T) {
	path, good := filepath.Join(t.TempDir(), "config"), testpki.NewCA("good").Cert
	bundle := base64.StdEncoding.EncodeToString(slices.Concat(testpki.OddRoot("odd"), good))
	testfiles.Write(path, text(`server: "https://localhost", certificate-authority-data: `+bundle, ""))
	if file := testpki.Must(kubeconfig.Read(path)); !slices.Equal(file.CA, good) || !strings.Contains(fmt.Sprint(file.LeftOut), "CN=odd") {
		t.Errorf("CAs %q, and left out: %v", file.CA, file.LeftOut)
	}
}

func TestErrorsNameTheCauseAndQuoteNothing(t *testing.T) {
	const server = `server: "https://localhost"`
	for want, content := range map[string][]byte{
		"certificate-authority-data holds raw PEM": []byte("clusters:\n- cluster:\n    certificate-authority-data: |-\n      -----BEGIN CERTIFICATE-----\n      secret\n"),
		"client-key-data holds raw PEM":            text(server, `client-key-data: "-----BEGIN PRIVATE KEY-----\nsecret"`),
		"is not base64":                            text(server, "client-key-data: secret!"),
		"kubelogin":                                text(server, "auth-provider: {name: oidc, config: {id-token: secret}}"),
		"near line 2":                              []byte("a: b\ntoken: [secret"),
		"names no cluster":                         nil,
		"its token":                                text(server, "tokenFile: missing"),
		"its certificate:":                         text(server, "client-certificate: missing, client-key: missing"),
		"its certificate authority":                text(server+", certificate-authority: missing", ""),
	} {
		path := filepath.Join(t.TempDir(), "config")
		testfiles.Write(path, content)
		if _, err := kubeconfig.Find(path, ""); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestFindMergesAsKubectlDoes(t *testing.T) {
	dir := t.TempDir()
	first, missing, last := filepath.Join(dir, "first"), filepath.Join(dir, "missing"), filepath.Join(dir, "last")
	testfiles.Write(first, []byte(`users: [{name: u, user: {token: first}}]`))
	testfiles.Write(last, text(`server: "https://localhost"`, "token: last"))
	t.Setenv("KUBECONFIG", strings.Join([]string{first, missing, last}, string(os.PathListSeparator)))
	if config := testpki.Must(kubeconfig.Find("", "")); config.Host != "https://localhost" || config.BearerToken != "first" {
		t.Errorf("found %s with the token %q", config.Host, config.BearerToken)
	}
	if _, err := kubeconfig.Find("", "other"); err == nil || !strings.Contains(err.Error(), `"other" does not exist`) {
		t.Errorf("an unknown context: %v", err)
	}
	t.Setenv("KUBECONFIG", missing)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := kubeconfig.Find("", ""); !errors.Is(err, kubeconfig.ErrNoCredentials) {
		t.Errorf("no file: %v", err)
	}
}
