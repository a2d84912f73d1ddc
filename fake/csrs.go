package fake

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"slices"
	"strings"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/kube/csrobject"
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

// Create files a request, and passes it to [Config.Decide]. A dry run does neither.
func (c *CSRClient) Create(ctx context.Context, request *certv1.CertificateSigningRequest, options metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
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
		if len(options.DryRun) == 0 {
			c.cluster.requests.put(request)
			c.cluster.review(request.DeepCopy())
		}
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

func invalid(name, path, detail string) error {
	return apierrors.NewInvalid(certv1.SchemeGroupVersion.WithKind("CertificateSigningRequest").GroupKind(), name,
		field.ErrorList{field.Invalid(field.NewPath(path), field.OmitValueType{}, detail)})
}

// validateRequest is the API server's check of a new request.
func validateRequest(request *certv1.CertificateSigningRequest) error {
	spec := request.Spec
	_, err := csrobject.Parse(spec.Request)
	switch {
	case request.Name == "":
		return invalid("", "metadata.name", "name or generateName is required")
	case err != nil:
		return invalid(request.Name, "spec.request", err.Error())
	case !csrobject.IsSignerName(spec.SignerName):
		return invalid(request.Name, "spec.signerName", "must be a domain and a path, such as example.com/signer")
	case len(spec.Usages) == 0:
		return invalid(request.Name, "spec.usages", "usages are required")
	case spec.ExpirationSeconds != nil && *spec.ExpirationSeconds < 600:
		return invalid(request.Name, "spec.expirationSeconds", "must be at least 600")
	}
	return nil
}

// validateConditions is the API server's check of a change to a request's conditions.
func validateConditions(before, after *certv1.CertificateSigningRequest) error {
	for _, kind := range []certv1.RequestConditionType{certv1.CertificateApproved, certv1.CertificateDenied, certv1.CertificateFailed} {
		if csrobject.Condition(before, kind) != nil && csrobject.Condition(after, kind) == nil {
			return invalid(before.Name, "status.conditions", "a verdict cannot be removed")
		}
	}
	for i, condition := range after.Status.Conditions {
		if csrobject.Condition(after, condition.Type) != &after.Status.Conditions[i] {
			return invalid(before.Name, "status.conditions", "a condition cannot stand twice")
		}
		if condition.Status != corev1.ConditionTrue {
			return invalid(before.Name, "status.conditions", "the status must be True")
		}
	}
	if csrobject.Condition(after, certv1.CertificateApproved) != nil && csrobject.Condition(after, certv1.CertificateDenied) != nil {
		return invalid(before.Name, "status.conditions", "Approved and Denied exclude each other")
	}
	return nil
}

// validateForSigner is the check that the built-in kubelet signers make after approval.
func validateForSigner(spec certv1.CertificateSigningRequestSpec, request *x509.CertificateRequest) error {
	hasHost := len(request.DNSNames)+len(request.IPAddresses) > 0
	purpose := certv1.UsageClientAuth
	switch spec.SignerName {
	case certv1.KubeletServingSignerName:
		purpose = certv1.UsageServerAuth
	case certv1.KubeAPIServerClientKubeletSignerName:
	default:
		return nil
	}
	usages := slices.DeleteFunc(slices.Clone(spec.Usages), func(u certv1.KeyUsage) bool { return u == certv1.UsageKeyEncipherment })
	switch {
	case !strings.HasPrefix(request.Subject.CommonName, "system:node:") || !slices.Equal(request.Subject.Organization, []string{"system:nodes"}):
		return errors.New("the subject is not a node's")
	case len(request.EmailAddresses)+len(request.URIs) > 0 || hasHost != (purpose == certv1.UsageServerAuth):
		return errors.New("the subject alternative names do not fit the signer")
	case len(usages) != 2 || !slices.Contains(usages, purpose) || !slices.Contains(usages, certv1.UsageDigitalSignature):
		return errors.New("the usages do not fit the signer")
	}
	return nil
}

// A Verdict is what [Config.Decide] makes of a request.
type Verdict int

// The verdicts.
const (
	Pending Verdict = iota
	Approved
	Denied
)

// ApproveAll is a [Config.Decide] that approves every request.
func ApproveAll(*certv1.CertificateSigningRequest) Verdict { return Approved }

// DenyAll is a [Config.Decide] that denies every request.
func DenyAll(*certv1.CertificateSigningRequest) Verdict { return Denied }

// Requests returns the requests that exist, in order of name.
func (c *Cluster) Requests() []*certv1.CertificateSigningRequest {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requests.all()
}

// Approve approves a request, which is then signed. To approve it again changes nothing.
func (c *Cluster) Approve(name string) error { return c.decide(name, certv1.CertificateApproved, "") }

// Deny denies a request with this message.
func (c *Cluster) Deny(name, message string) error {
	return c.decide(name, certv1.CertificateDenied, message)
}

// Fail marks a request as failed, as a signer does that will not sign it.
func (c *Cluster) Fail(name, message string) error {
	return c.decide(name, certv1.CertificateFailed, message)
}

// Delete removes a request, as an operator or the cluster's cleaner does.
func (c *Cluster) Delete(name string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.requests.delete(name)
}

func (c *Cluster) decide(name string, kind certv1.RequestConditionType, message string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	request, err := c.requests.get(name)
	if err != nil || csrobject.Condition(request, kind) != nil {
		return err
	}
	return c.addCondition(request, kind, "Fake"+string(kind), message)
}

// The methods below need the lock.

func (c *Cluster) review(request *certv1.CertificateSigningRequest) {
	decide := c.config.Decide
	if decide == nil {
		return
	}
	apply := func() {
		if now, ok := c.requests.objects[request.Name]; !ok || now.ResourceVersion != request.ResourceVersion {
			return // Someone else was quicker.
		}
		switch decide(request.DeepCopy()) {
		case Approved:
			_ = c.addCondition(request, certv1.CertificateApproved, "FakeApproved", "")
		case Denied:
			_ = c.addCondition(request, certv1.CertificateDenied, "FakeDenied", "denied by the cluster's policy")
		case Pending:
		}
	}
	if c.config.Delay <= 0 {
		apply()
		return
	}
	time.AfterFunc(c.config.Delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		apply()
	})
}

func (c *Cluster) addCondition(request *certv1.CertificateSigningRequest, kind certv1.RequestConditionType, reason, message string) error {
	return c.setConditions(request, append(request.DeepCopy().Status.Conditions, certv1.CertificateSigningRequestCondition{
		Type: kind, Status: corev1.ConditionTrue, Reason: reason, Message: message, LastUpdateTime: metav1.NewTime(c.now()),
	}))
}

func (c *Cluster) setConditions(request *certv1.CertificateSigningRequest, conditions []certv1.CertificateSigningRequestCondition) error {
	request.Status.Conditions = conditions
	if err := validateConditions(c.requests.objects[request.Name], request); err != nil {
		return err
	}
	c.requests.put(request)
	c.sign(request.DeepCopy())
	return nil
}
