package fleet_test

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/test/testpki"
)

func TestTheClustersOwnCertificates(t *testing.T) {
	const day = 24 * time.Hour
	ca, ending := testpki.NewCA("cluster", testpki.Valid(-3600*day, 50*day)), testpki.NewCA("hook", testpki.Valid(-360*day, 5*day))
	hook := func(name string, bundle ...[]byte) string {
		return fmt.Sprintf(`{"metadata": {"name": %q}, "webhooks": [{"clientConfig": {"caBundle": %q}}]}`, name, base64.StdEncoding.EncodeToString(slices.Concat(bundle...)))
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch path.Base(r.URL.Path) {
		case "validatingwebhookconfigurations":
			_, _ = fmt.Fprintf(w, `{"items": [%s, %s]}`, hook("ending", ending.Cert), hook("replaced", ending.Cert, testpki.NewCA("next", testpki.Valid(0, 365*day)).Cert))
		case "customresourcedefinitions":
			w.WriteHeader(http.StatusForbidden)
		case "apiservices":
			w.WriteHeader(http.StatusInternalServerError)
		default:
			_, _ = fmt.Fprint(w, `{"items": []}`)
		}
	}))
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*ca.Leaf(testpki.Valid(-345*day, 20*day)).TLS}}
	server.StartTLS()
	defer server.Close()
	config := &rest.Config{Host: server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: ca.Cert}}
	var got []string
	for _, c := range testpki.Must(fleet.NewView(func() (*rest.Config, error) { return config, nil }, "")).Cluster(t.Context(), true) {
		problem, _, _ := strings.Cut(c.Problem, ":")
		got = append(got, fmt.Sprintf("%s %s: %s: %t", c.Kind, c.Name, problem, c.NeedsAttention()))
	}
	if want := []string{
		"ca cluster " + fleet.KeyID(ca.TLS.Leaf) + ": it ends soon: true", "apiserver " + server.Listener.Addr().String() + ": it ends soon: true",
		"caBundle ValidatingWebhookConfiguration ending: it ends soon: true", "caBundle CustomResourceDefinition: not checked: false", "caBundle APIService: not checked: true",
	}; !slices.Equal(got, want) {
		t.Error(strings.Join(got, "\n"))
	}
}
