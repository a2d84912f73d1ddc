package fake

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strings"

	certv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

func requestResource() schema.GroupResource { return certv1.Resource("certificatesigningrequests") }

func requestFields(request *certv1.CertificateSigningRequest) fields.Set {
	return fields.Set{"metadata.name": request.Name, "spec.signerName": request.Spec.SignerName}
}

// A CSRClient has the signatures of the generated CertificateSigningRequest client.
type CSRClient struct {
	cluster *Cluster
	user    string
	groups  []string
}

// CSRs returns a client that acts as an administrator.
func (c *Cluster) CSRs() *CSRClient { return c.CSRsAs(admin, "system:masters") }

const admin = "admin"

// CSRsAs returns a client whose requests name this user. It checks no permission.
func (c *Cluster) CSRsAs(user string, groups ...string) *CSRClient {
	return &CSRClient{c, user, slices.Concat(groups, []string{"system:authenticated"})}
}

func (c *CSRClient) call(verb string) Call {
	return Call{User: c.user, Verb: verb, Resource: requestResource().Resource}
}

// Create files a request, and passes it to [Config.Decide].
func (c *CSRClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, _ metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	return serve(ctx, c.cluster, c.call("create"), func() (*certv1.CertificateSigningRequest, error) {
		request := request.DeepCopy()
		if request.Name == "" && request.GenerateName != "" {
			request.Name = request.GenerateName + strings.ToLower(rand.Text()[:8])
		}
		if err := validateRequest(request); err != nil {
			return nil, err
		}
		if _, exists := c.cluster.requests.objects[request.Name]; exists {
			return nil, apierrors.NewAlreadyExists(requestResource(), request.Name)
		}
		request.UID, request.CreationTimestamp = types.UID(rand.Text()), metav1.NewTime(c.cluster.now())
		request.Spec.Username, request.Spec.Groups = c.user, slices.Clone(c.groups)
		request.Status = certv1.CertificateSigningRequestStatus{}
		c.cluster.requests.put(request)
		c.cluster.review(request.DeepCopy())
		return request, nil
	})
}

// Get reads a request.
func (c *CSRClient) Get(ctx context.Context, name string, _ metav1.GetOptions) (*certv1.CertificateSigningRequest, error) {
	return serve(ctx, c.cluster, c.call("get"), func() (*certv1.CertificateSigningRequest, error) { return c.cluster.requests.get(name) })
}

// List reads requests. It selects by metadata.name and spec.signerName.
func (c *CSRClient) List(ctx context.Context, options metav1.ListOptions) (*certv1.CertificateSigningRequestList, error) {
	return serve(ctx, c.cluster, c.call("list"), func() (*certv1.CertificateSigningRequestList, error) {
		items, meta, err := c.cluster.requests.list(options)
		return &certv1.CertificateSigningRequestList{ListMeta: meta, Items: values(items)}, err
	})
}

// Watch follows requests. It selects as List does.
func (c *CSRClient) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return serve(ctx, c.cluster, c.call("watch"), func() (watch.Interface, error) { return c.cluster.requests.watch(ctx, options) })
}

// Delete removes a request.
func (c *CSRClient) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	_, err := serve(ctx, c.cluster, c.call("delete"), func() (struct{}, error) { return struct{}{}, c.cluster.requests.delete(name) })
	return err
}

// UpdateApproval replaces a request's conditions, and signs it if they approve it.
func (c *CSRClient) UpdateApproval(ctx context.Context, name string, request *certv1.CertificateSigningRequest, _ metav1.UpdateOptions) (*certv1.CertificateSigningRequest, error) {
	return serve(ctx, c.cluster, c.call("update"), func() (*certv1.CertificateSigningRequest, error) {
		stored, err := c.cluster.requests.get(name)
		if err != nil {
			return nil, err
		}
		if request.ResourceVersion != "" && request.ResourceVersion != stored.ResourceVersion || request.UID != "" && request.UID != stored.UID {
			return nil, apierrors.NewConflict(requestResource(), name, errors.New("the object has been modified"))
		}
		return stored, c.cluster.setConditions(stored, request.DeepCopy().Status.Conditions)
	})
}

func values[T any](pointers []*T) []T {
	items := make([]T, len(pointers))
	for i, pointer := range pointers {
		items[i] = *pointer
	}
	return items
}
