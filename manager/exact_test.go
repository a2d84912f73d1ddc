package manager_test

import (
	"bytes"
	"context"
	"crypto/x509/pkix"
	"encoding/asn1"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/test/testpki"
	"github.com/certrotor/certrotor/manager"
)

func TestRequestIsExactlyWhatWasSaidAndIsMadeOnce(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Spec = csr.Spec{
			SignerName: "example.com/ipsec", Usages: []certv1.KeyUsage{certv1.UsageKeyEncipherment, certv1.UsageIPsecTunnel}, ExactUsages: true,
			Labels: map[string]string{"a": "1", "b": "2"}, Annotations: map[string]string{"c": "3"}, NamePrefix: "edge-1.",
		}
		// The standard library would put the organization first.
		subject := testpki.Must(asn1.Marshal(pkix.RDNSequence{
			{{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: "edge-1"}}, {{Type: asn1.ObjectIdentifier{2, 5, 4, 10}, Value: "edges"}},
		}))
		extension := pkix.Extension{Id: asn1.ObjectIdentifier{2, 999, 1}, Value: asn1.NullBytes}
		s.config.Template = &csr.Template{RawSubject: subject, ExtraExtensions: []pkix.Extension{extension}}
		s.set(manually)
		s.start()
		s.start()
		s.approve()
		s.start()
		pass(time.Hour)
		s.wantRequests(1)
		s.wantAllWell()

		object, spec := s.cluster.Requests()[0], s.config.Spec
		if !slices.Equal(object.Spec.Usages, spec.Usages) || !maps.Equal(object.Labels, spec.Labels) ||
			!maps.Equal(object.Annotations, spec.Annotations) || !strings.HasPrefix(object.Name, "edge-1.") {
			s.t.Errorf("asked for %v in %+v", object.Spec.Usages, object.ObjectMeta)
		}
		request := testpki.Must(csrobject.Parse(object.Spec.Request))
		if !bytes.Equal(request.RawSubject, subject) || !reflect.DeepEqual(request.Extensions, []pkix.Extension{extension}) {
			s.t.Errorf("the request has %x and %v", request.RawSubject, request.Extensions)
		}

		s.config.Template.ExtraExtensions[0].Critical = true
		s.start()
		s.wantState(manager.Requesting, manager.Changed)
		s.config.Spec.Labels["a"] = "other"
		s.start()
		s.wantRequests(3)
	})
}

func TestBadMetadataAndRawPartsAreRefused(t *testing.T) {
	id := asn1.ObjectIdentifier{2, 999, 1}
	for want, edit := range map[string]func(*manager.Config){
		"labels":        func(c *manager.Config) { c.Spec.Labels = map[string]string{"a": "two words"} },
		"annotations":   func(c *manager.Config) { c.Spec.Annotations = map[string]string{"a b": ""} },
		"name prefix":   func(c *manager.Config) { c.Spec.NamePrefix = "a; reboot " },
		"none is named": func(c *manager.Config) { c.Spec.ExactUsages = true },
		"raw subject":   func(c *manager.Config) { c.Template.RawSubject = []byte("CN=a") },
		"twice":         func(c *manager.Config) { c.Template.ExtraExtensions = []pkix.Extension{{Id: id}, {Id: id}} },
		"or Keys":       func(c *manager.Config) { c.KeyType, c.Keys = csr.P384, new(testpki.Vault) },
	} {
		config := manager.Config{Spec: serving(), Template: new(hosts("a.test"))}
		edit(&config)
		if _, err := manager.New(config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

type renamingClient struct{ csr.Client }

func (c renamingClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	request.Name, request.GenerateName = "", "theirs-"
	return c.Client.Create(ctx, request, options)
}

func TestClientThatGeneratesNamesFailsWithoutAFlood(t *testing.T) {
	inScene(t, func(s *scene) {
		s.config.Client = renamingClient{s.cluster.CSRs()}
		s.start()
		pass(time.Hour)
		s.wantCause("Spec.NamePrefix")
		s.wantRequestsBetween(5, 12)
	})
}
