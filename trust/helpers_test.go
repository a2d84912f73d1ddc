package trust_test

import (
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/internal/test/testrun"
	"github.com/certrotor/certrotor/trust"
)

const (
	configMaps = "/api/v1/namespaces/ns/configmaps/"
	validating = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/"
	hooks      = validating + "hooks"
)

// ca returns a new CA as PEM.
func ca(name string) []byte { return testpki.NewCA(name).Cert }

// names lists, in order, the CAs that Go's own reader finds.
func names(data []byte) string {
	var found []string
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		found = append(found, testpki.Must(x509.ParseCertificate(block.Bytes)).Subject.CommonName)
	}
	slices.Sort(found)
	return strings.Join(found, "+")
}

func (c *cluster) publish(name string, parts ...[]byte) {
	c.put(configMaps+name, doc{"data": doc{"ca.crt": string(slices.Concat(parts...))}})
}

// install writes a configuration with one webhook for each bundle, as Helm would.
func (c *cluster) install(at string, bundles ...[]byte) {
	var webhooks []doc
	for _, bundle := range bundles {
		webhooks = append(webhooks, doc{"clientConfig": doc{"caBundle": bundle}})
	}
	c.put(at, doc{"webhooks": webhooks})
}

func (c *cluster) bundles(at string) (all [][]byte) {
	for _, webhook := range c.get(at)["webhooks"].([]any) {
		all = append(all, caBundle(webhook, "/clientConfig"))
	}
	return all
}

func caBundle(object any, pointer string) []byte {
	text, _ := field(object, pointer)["caBundle"].(string)
	return testpki.Must(base64.StdEncoding.DecodeString(text))
}

// holds lists the CAs of each webhook.
func (c *cluster) holds(at string) string {
	var all []string
	for _, bundle := range c.bundles(at) {
		all = append(all, names(bundle))
	}
	return strings.Join(all, " ")
}

// expect lets d of simulated time pass, and then checks the CAs of each webhook.
func (c *cluster) expect(t *testing.T, d time.Duration, want string) {
	t.Helper()
	time.Sleep(d)
	synctest.Wait()
	if got := c.holds(hooks); got != want {
		t.Fatalf("the webhooks hold %q, want %q", got, want)
	}
}

// toHooks carries the ConfigMap of this name to the configuration "hooks".
func (c *cluster) toHooks(name string) trust.Config {
	return trust.Config{
		Sources: []trust.Source{trust.Source("configmap:ns/" + name + "/ca.crt")},
		Targets: []trust.Target{"validatingwebhook:hooks"}, Cluster: c.config,
	}
}

func newSyncer(config trust.Config) *trust.Syncer {
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	return testpki.Must(trust.New(config))
}

func start(t *testing.T, config trust.Config) (syncer *trust.Syncer, stop func()) {
	syncer = newSyncer(config)
	return syncer, testrun.Start(t, syncer.Run)
}

func says(err error, text string) bool { return err != nil && strings.Contains(err.Error(), text) }

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if !says(err, text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// simulate runs test with a new cluster, in simulated time.
func simulate(t *testing.T, test func(*testing.T, *cluster)) {
	synctest.Test(t, func(t *testing.T) { test(t, new(cluster)) })
}

// afterOwnMark returns a caBundle without its first line, which must list the CAs that came from the sources.
func afterOwnMark(bundle []byte) []byte {
	first, rest, _ := strings.Cut(string(bundle), "\n")
	if !strings.HasPrefix(first, "# certrotor: from the source: ") {
		return nil
	}
	return []byte(rest)
}
