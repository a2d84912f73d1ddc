package trust_test

import (
	"errors"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/trust"
)

func TestNewSaysWhatIsWrong(t *testing.T) {
	refused := func(config trust.Config, want string) {
		t.Helper()
		config.Cluster = func() (*rest.Config, error) { return nil, errors.New("no credentials") }
		_, err := trust.New(config)
		if wantError(t, err, want); says(err, "hunter") {
			t.Errorf("a password is in: %v", err)
		}
	}
	from, to := []trust.Source{"file:in"}, []trust.Target{"file:out"}
	refused(trust.Config{Targets: to}, "one source")
	refused(trust.Config{Sources: from, Targets: to, Overlap: new(-time.Second)}, "negative")
	for source, want := range map[trust.Source]string{
		"":                       "file:PATH",
		`C:\k\ca.crt`:            "file:PATH",
		"crd:x":                  "clustertrustbundle:SIGNER",
		"file:":                  "path is missing",
		"configmap:ns/name":      "configmap:NAMESPACE/NAME/KEY",
		"secret:/name/key":       "secret:NAMESPACE/NAME/KEY",
		"secret:../name/key":     "may not be '..'",
		"secret:ns/name/key":     "no credentials",
		"clustertrustbundle:a":   "signer's name",
		"clustertrustbundle:a/b": "no credentials",
	} {
		refused(trust.Config{Sources: []trust.Source{source}, Targets: to}, want)
	}
	for target, want := range map[trust.Target]string{
		"pod:ns/name":                      "apiservice:NAME",
		"secret:ns/name":                   "NAMESPACE/NAME/KEY",
		"file:./in":                        "also a source",
		"crd:":                             "name is missing",
		"crd:a/status":                     "may not contain '/'",
		"apiservice:v1.":                   "no credentials",
		"sftp://localhost/ca.crt":          "USER@HOST",
		"sftp://u@localhost":               "USER@HOST",
		"sftp://u@/ca.crt":                 "USER@HOST",
		"sftp://u@localhost:ca/ca.crt":     "USER@HOST",
		"sftp://u@localhost:65536/ca.crt":  "port must be",
		"sftp://u@localhost/k/":            "not its folder",
		"sftp://u@localhost/100%":          "%25",
		"sftp://u:hunter2@localhost/ca":    "password is not accepted",
		"sftp://u:hunter/2@localhost/ca":   "USER@HOST",
		"https://u:hunter2@localhost/a@b/": "file:PATH",
	} {
		refused(trust.Config{Sources: from, Targets: []trust.Target{target}}, want)
	}
}
