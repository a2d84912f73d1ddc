// Package csr gets one certificate from the certificates.k8s.io/v1 API.
//
// A [Request] is idempotent: its name comes from its key and what it asks for.
// A program that keeps the key finds the same request again after a crash, a
// time-out or a lost reply, and never leaves a spare one behind.
package csr

import (
	"bytes"
	"cmp"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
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
	der, err := r.sign()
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

// sign returns the PKCS #10 request. With an empty subject its other names are critical, as RFC 5280 says.
func (r *Request) sign() ([]byte, error) {
	t := r.template
	template := &x509.CertificateRequest{
		Subject: t.Subject, DNSNames: t.DNSNames, IPAddresses: t.IPAddresses, URIs: t.URIs, EmailAddresses: t.EmailAddresses,
		RawSubject: t.RawSubject, ExtraExtensions: t.ExtraExtensions,
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, template, r.key)
	if err != nil || len(t.Subject.ToRDNSequence()) > 0 {
		return der, err
	}
	// crypto/x509 encodes that extension, but has no way to mark it.
	plain, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, err
	}
	template.ExtraExtensions = plain.Extensions
	for i, extension := range plain.Extensions {
		plain.Extensions[i].Critical = extension.Critical || extension.Id.Equal(asn1.ObjectIdentifier{2, 5, 29, 17})
	}
	return x509.CreateCertificateRequest(rand.Reader, template, r.key)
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

// Client is the part of the API that a request needs. A clientset's
// CertificatesV1().CertificateSigningRequests() is one.
type Client interface {
	Create(context.Context, *certv1.CertificateSigningRequest, metav1.CreateOptions) (*certv1.CertificateSigningRequest, error)
	List(context.Context, metav1.ListOptions) (*certv1.CertificateSigningRequestList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// A Stage is how far a request has come.
type Stage string

// The stages of a request that has no answer yet.
const (
	AwaitingApproval  Stage = "awaiting approval"
	AwaitingSignature Stage = "approved, awaiting the signer"
)

// busyPatience is how long Obtain keeps to itself that a busy server turns its reads away.
const busyPatience = 2 * time.Minute

// Obtain creates the request, or finds it again, and waits as long as it takes
// for the certificate. That costs two API requests: a create and a watch. If
// progress is not nil, it is told the Stage at each sight of the request. A watch
// that gets 429 or 503 is tried again for two minutes, with no further create.
//
// The result has the signer's whole chain and the request's key. Its names,
// usages and dates are the caller's to judge.
//
// An [*Error] is the end of this request. After any other error, call Obtain again.
func (r *Request) Obtain(ctx context.Context, client Client, progress func(Stage)) (*tls.Certificate, error) {
	ours, err := r.object()
	if err != nil {
		return nil, err
	}
	stream := listwatch.Stream[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList]{
		API: client, FieldSelector: listwatch.ByName(r.name),
	}
	createCtx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	created, err := client.Create(createCtx, ours.DeepCopy(), metav1.CreateOptions{})
	cancel()
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, fmt.Errorf("create request %s: %w", r.name, err)
	}
	if err == nil && created.Name != r.name {
		return nil, &Error{Request: r.name, Outcome: Renamed, Message: "the client filed it as " + created.Name + "; set Spec.NamePrefix in place of GenerateName"}
	}
	if err == nil {
		// Admission may have edited the spec, and that does not make it someone else's.
		ours, stream.After = created, created.ResourceVersion
		if pair, err := r.examine(ours, created, progress); pair != nil || err != nil {
			return pair, err
		}
	}
	var busySince time.Time
	for found, err := range stream.One(ctx) {
		if err != nil {
			busySince = cmp.Or(busySince, time.Now())
			if retry.IsBusy(err) && time.Since(busySince)+retry.After(err) < busyPatience {
				continue
			}
			return nil, fmt.Errorf("follow request %s: %w", r.name, err)
		}
		busySince = time.Time{}
		if pair, err := r.examine(ours, found, progress); pair != nil || err != nil {
			return pair, err
		}
	}
	return nil, ctx.Err()
}

// examine returns neither a pair nor an error while there is more to wait for.
func (r *Request) examine(ours, found *certv1.CertificateSigningRequest, progress func(Stage)) (*tls.Certificate, error) {
	if found == nil {
		return nil, &Error{Request: r.name, Outcome: Deleted}
	}
	if !sameRequest(ours.Spec, found.Spec) {
		return nil, &Error{Request: r.name, Outcome: Foreign, Message: "it was made by " + found.Spec.Username}
	}
	// The server takes a certificate on any request, so the conditions come first.
	if denied := csrobject.Condition(found, certv1.CertificateDenied); denied != nil {
		return nil, &Error{Request: r.name, Outcome: Denied, Reason: denied.Reason, Message: denied.Message}
	}
	if failed := csrobject.Condition(found, certv1.CertificateFailed); failed != nil {
		return nil, &Error{Request: r.name, Outcome: Failed, Reason: failed.Reason, Message: failed.Message}
	}
	stage := AwaitingApproval
	if csrobject.Condition(found, certv1.CertificateApproved) != nil {
		if len(found.Status.Certificate) > 0 {
			return r.pairFrom(found.Status.Certificate)
		}
		stage = AwaitingSignature
	}
	if progress != nil {
		progress(stage)
	}
	return nil, nil
}

func (r *Request) pairFrom(answer []byte) (*tls.Certificate, error) {
	contents, err := pemfile.Parse(answer)
	if err != nil {
		return nil, &Error{Request: r.name, Outcome: BadAnswer, Message: err.Error()}
	}
	contents.Keys = []crypto.Signer{r.key}
	pair, err := contents.Pair()
	if err != nil {
		return nil, &Error{Request: r.name, Outcome: BadAnswer, Message: "it has no certificate for our key"}
	}
	return pair, nil
}

// An Outcome is the way in which a request ended without a certificate.
type Outcome string

// After Deleted, the same Request can be made again. The other outcomes take a new key.
const (
	// Denied is an approver's refusal.
	Denied Outcome = "denied"
	// Failed is a signer's refusal.
	Failed Outcome = "failed"
	// Deleted means that the request left the cluster before it was answered.
	Deleted Outcome = "deleted"
	// Foreign means that someone else's request has this one's name.
	Foreign Outcome = "foreign"
	// Renamed means that the Client filed the request under another name, as with
	// GenerateName, where it could not be found again. Use [Spec.NamePrefix].
	Renamed Outcome = "renamed"
	// BadAnswer means that what the signer returned cannot be used.
	BadAnswer Outcome = "bad_answer"
)

// An Error is the end of a request, as opposed to a failure to reach the API.
type Error struct {
	// Request is the request's name.
	Request string
	Outcome Outcome
	// Reason and Message may be text from the cluster. Error quotes them.
	Reason, Message string
}

func (e *Error) Error() string {
	what := "was " + string(e.Outcome)
	switch e.Outcome {
	case Failed:
		what = "failed at the signer"
	case Foreign:
		what = "is someone else's"
	case BadAnswer:
		what = "got a bad answer"
	}
	if detail := strings.Trim(e.Reason+": "+e.Message, ": "); detail != "" {
		return fmt.Sprintf("request %s %s: %q", e.Request, what, detail)
	}
	return fmt.Sprintf("request %s %s", e.Request, what)
}
