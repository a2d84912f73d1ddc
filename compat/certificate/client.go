package certificate

import (
	"context"
	"crypto/tls"
	"errors"
	"sync/atomic"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/csr"
)

// connect passes on the current certificate whatever its subject, since the program may have no other credential.
func (a *adapter) connect(*tls.Certificate) (csr.Client, error) {
	clientset, err := a.config.ClientsetFn(a.Current())
	if err != nil {
		return nil, err
	}
	return healthClient{clientset.CertificatesV1().CertificateSigningRequests(), &a.healthy}, nil
}

// A healthClient notes whether the API server answers. A refusal is an answer.
type healthClient struct {
	client  csr.Client
	healthy *atomic.Bool
}

func (c healthClient) note(err error) {
	if !errors.Is(err, context.Canceled) {
		c.healthy.Store(err == nil || apierrors.IsUnauthorized(err) ||
			apierrors.ReasonForError(err) != metav1.StatusReasonUnknown && !apierrors.IsUnexpectedServerError(err))
	}
}

func (c healthClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := c.client.Create(ctx, request, options)
	c.note(err)
	return created, err
}

func (c healthClient) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	list, err := c.client.List(ctx, options)
	c.note(err)
	return list, err
}

func (c healthClient) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	watcher, err := c.client.Watch(ctx, options)
	c.note(err)
	return watcher, err
}
