package csr

import (
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
)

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
