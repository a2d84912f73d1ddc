// Package csr gets one certificate from the certificates.k8s.io/v1 API.
//
// A [Request] is idempotent: its name comes from its key and what it asks for.
// A program that keeps the key finds the same request again after a crash, a
// time-out or a lost reply, and never leaves a spare one behind.
package csr

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	certv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
)

// A Request asks for one certificate for one key.
type Request struct {
	name     string
	key      crypto.Signer
	spec     Spec
	template Template
	// built saves a signature at each further try.
	built atomic.Pointer[certv1.CertificateSigningRequest]
}

// New checks its arguments and sends nothing.
func New(key crypto.Signer, spec Spec, template Template) (*Request, error) {
	if err := spec.Validate(); err != nil {
		return nil, err
	}
	template, err := template.Normalize()
	if err != nil {
		return nil, err
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	spec.Usages, spec.Labels, spec.Annotations = spec.UsagesFor(key.Public()), maps.Clone(spec.Labels), maps.Clone(spec.Annotations)
	// An upgrade finds its pending request by this hash, so a request's input must never change.
	input := fmt.Appendf(nil, "%x %q %q %d %q", public, spec.SignerName, spec.Usages, int64(spec.Lifetime.Seconds()), template.Names())
	if len(spec.Labels)+len(spec.Annotations) > 0 {
		input = fmt.Appendf(input, " %q %q", spec.Labels, spec.Annotations)
	}
	sum := sha256.Sum256(input)
	name := fmt.Sprintf("%s%x", cmp.Or(spec.NamePrefix, readableName(template)+"-"), sum[:hashBytes])
	return &Request{name: name, key: key, spec: spec, template: template}, nil
}

const hashBytes = 8

// Name is the object's name, such as certrotor-node-1-5f0c9e1ab37d2c44. It is safe in a shell.
func (r *Request) Name() string { return r.name }

func readableName(template Template) string {
	holder := strings.ToLower(strings.TrimPrefix(template.Subject.CommonName, "system:node:"))
	words := strings.FieldsFunc(holder[:min(len(holder), 63)], func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	return strings.Join(append([]string{"certrotor"}, words...), "-")
}

// object returns what to create, which the caller must not modify.
func (r *Request) object() (*certv1.CertificateSigningRequest, error) {
	if object := r.built.Load(); object != nil {
		return object, nil
	}
	t := r.template
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
		Subject: t.Subject, DNSNames: t.DNSNames, IPAddresses: t.IPAddresses, URIs: t.URIs, EmailAddresses: t.EmailAddresses,
		RawSubject: t.RawSubject, ExtraExtensions: t.ExtraExtensions,
	}, r.key)
	if err != nil {
		return nil, fmt.Errorf("build request %s: %w", r.name, err)
	}
	object := &certv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{Name: r.name, Labels: r.spec.Labels, Annotations: r.spec.Annotations},
		Spec: certv1.CertificateSigningRequestSpec{
			Request:    pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}),
			SignerName: r.spec.SignerName, Usages: r.spec.Usages,
		},
	}
	if r.spec.Lifetime != 0 {
		object.Spec.ExpirationSeconds = new(int32(r.spec.Lifetime.Seconds()))
	}
	r.built.Store(object)
	return object, nil
}

// sameRequest reports whether found asks for what ours does. Their bytes may
// differ, because an ECDSA signature is random.
func sameRequest(ours, found certv1.CertificateSigningRequestSpec) bool {
	if ours.SignerName != found.SignerName || !slices.Equal(ours.Usages, found.Usages) ||
		ptr.Deref(ours.ExpirationSeconds, 0) != ptr.Deref(found.ExpirationSeconds, 0) {
		return false
	}
	if bytes.Equal(ours.Request, found.Request) {
		return true
	}
	a, errA := csrobject.Parse(ours.Request)
	b, errB := csrobject.Parse(found.Request)
	return errA == nil && errB == nil && bytes.Equal(a.RawTBSCertificateRequest, b.RawTBSCertificateRequest)
}
