package certificate

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A server is what the answers to creates have shown of the API server.
type server struct {
	// healthy is set by a new certificate, a 401 or a 403, and not while a CSR waits: a kubelet without a certificate exits on it.
	healthy atomic.Bool
	// ahead is how far its clock is ahead of this host's, which must not take a new certificate for one from the future.
	ahead atomic.Int64
}

func (s *server) Now() time.Time                  { return time.Now().Add(time.Duration(s.ahead.Load())) }
func (s *server) Since(t time.Time) time.Duration { return s.Now().Sub(t) }

func (s *server) note(created *certv1.CertificateSigningRequest, err error) {

	switch {
	case err == nil && time.Until(created.CreationTimestamp.Time) > time.Minute:
		s.ahead.Store(int64(time.Until(created.CreationTimestamp.Time)))
	case err == nil:
		s.ahead.Store(0)
	case !apierrors.IsAlreadyExists(err) && !errors.Is(err, context.Canceled):
		s.healthy.Store(apierrors.IsUnauthorized(err) || apierrors.IsForbidden(err))
	}
}

// A client makes one attempt through the program's clientset. That may file the CSR under
// another name, as a wrapper does, or answer with objects that have only a status, as tests' fakes do.
type client struct {
	next   csr.Client
	server *server
	// ours is nil unless the CSR was filed as alias.
	ours  *certv1.CertificateSigningRequest
	alias string
}

func (c *client) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions,
) (*certv1.CertificateSigningRequest, error) {
	created, err := c.next.Create(ctx, request.DeepCopy(), options)
	if err == nil && created == nil {
		err = errors.New("the clientset returned no object")
	}
	if c.server.note(created, err); err != nil || created.Name == request.Name {
		return created, err
	}
	c.ours, c.alias = request, created.Name
	return c.asOurs(created), nil
}

func (c *client) asOurs(found *certv1.CertificateSigningRequest) *certv1.CertificateSigningRequest {
	if found.Name != c.alias && found.Name != "" {
		return found
	}
	renamed := *found
	renamed.Name, renamed.Spec = c.ours.Name, c.ours.Spec
	return &renamed
}

func (c *client) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	if c.ours == nil {
		return c.next.List(ctx, options)
	}
	options.FieldSelector = listwatch.ByName(c.alias)
	list, err := c.next.List(ctx, options)
	list = list.DeepCopy()
	for i := 0; err == nil && i < len(list.Items); i++ {
		list.Items[i] = *c.asOurs(&list.Items[i])
	}
	return list, err
}

func (c *client) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if c.ours == nil {
		return c.next.Watch(ctx, options)
	}
	options.FieldSelector = listwatch.ByName(c.alias)
	watcher, err := c.next.Watch(ctx, options)
	if err != nil {
		return nil, err
	}
	return watch.Filter(watcher, func(event watch.Event) (watch.Event, bool) {
		if found, ok := event.Object.(*certv1.CertificateSigningRequest); ok {
			event.Object = c.asOurs(found)
		}
		return event, true
	}), nil
}
