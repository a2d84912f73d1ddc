package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	certv1 "k8s.io/api/certificates/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A Type describes one kind of API object.
type Type[T listwatch.Object, L listwatch.List] struct {
	Resource schema.GroupVersionResource
	Kind     string
	New      func() T
	NewList  func() L
	// JSON is for Go types without protobuf code, such as partial ones.
	JSON bool
}

// A Resource is a client for one Type, with the generated clients' signatures.
type Resource[T listwatch.Object, L listwatch.List] struct {
	kind      Type[T, L]
	namespace string
	client    *rest.RESTClient
	decoder   runtime.Decoder
}

// Codecs returns the serializers for this Type alone.
func (t Type[T, L]) Codecs() serializer.CodecFactory {
	version := t.Resource.GroupVersion()
	if t.Kind == metadataKind {
		version = metav1.SchemeGroupVersion
	}
	scheme := runtime.NewScheme()
	scheme.AddKnownTypeWithName(version.WithKind(t.Kind), t.New())
	scheme.AddKnownTypeWithName(version.WithKind(t.Kind+"List"), t.NewList())
	metav1.AddToGroupVersion(scheme, version)
	return serializer.NewCodecFactory(scheme)
}

// On returns a client. The namespace is empty for a cluster-wide Type.
func (t Type[T, L]) On(conn *Conn, namespace string) *Resource[T, L] {
	version, codecs, root := t.Resource.GroupVersion(), t.Codecs(), "/apis"
	if version.Group == "" {
		root = "/api"
	}
	content := rest.ClientContentConfig{GroupVersion: version, ContentType: runtime.ContentTypeJSON, Negotiator: runtime.NewClientNegotiator(codecs.WithoutConversion(), version)}
	if !t.JSON {
		content.ContentType, content.AcceptContentTypes = runtime.ContentTypeProtobuf, runtime.ContentTypeProtobuf+","+runtime.ContentTypeJSON
	}
	client, _ := rest.NewRESTClient(conn.origin, rest.DefaultVersionedAPIPath(root, version), content, nil, conn.client) // It has no error to return.
	return &Resource[T, L]{kind: t, namespace: namespace, client: client, decoder: codecs.UniversalDeserializer()}
}

// Stream follows the objects that a field selector picks, which may be empty.
func (r *Resource[T, L]) Stream(fieldSelector string) listwatch.Stream[T, L] {
	return listwatch.Stream[T, L]{API: r, FieldSelector: fieldSelector}
}

func (r *Resource[T, L]) request(base *rest.Request, options runtime.Object) *rest.Request {
	if kind := r.kind.Kind; kind == metadataKind {
		if list, ok := options.(*metav1.ListOptions); ok && !list.Watch {
			kind += "List"
		}
		base.SetHeader("Accept", runtime.ContentTypeProtobuf+";as="+kind+";g=meta.k8s.io;v=v1")
	}
	return base.MaxRetries(0).NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.kind.Resource.Resource).
		SpecificallyVersionedParams(options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

func send[O runtime.Object](ctx context.Context, request *rest.Request, result O) (O, error) {
	return result, request.Do(ctx).Into(result)
}

// Get reads one object.
func (r *Resource[T, L]) Get(ctx context.Context, name string, options metav1.GetOptions) (T, error) {
	return send(ctx, r.request(r.client.Get(), &options).Name(name), r.kind.New())
}

// List reads one page of objects.
func (r *Resource[T, L]) List(ctx context.Context, options metav1.ListOptions) (L, error) {
	return send(ctx, r.request(r.client.Get(), &options), r.kind.NewList())
}

// ListWithin is like List, but reads at most maxBytes. It returns the size of
// the answer, which is above maxBytes if the page is too large to return.
func (r *Resource[T, L]) ListWithin(ctx context.Context, options metav1.ListOptions, maxBytes int) (page L, size int, err error) {
	body, err := r.request(r.client.Get(), &options).Stream(ctx)
	if err != nil {
		return page, 0, err
	}
	defer func() { _ = body.Close() }()
	data, err := io.ReadAll(io.LimitReader(body, int64(maxBytes)+1))
	if err != nil || len(data) > maxBytes {
		return page, len(data), err
	}
	page = r.kind.NewList()
	return page, len(data), runtime.DecodeInto(r.decoder, data, page)
}

// Watch streams changes.
func (r *Resource[T, L]) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	return r.request(r.client.Get(), &options).Watch(ctx)
}

// Create adds an object.
func (r *Resource[T, L]) Create(ctx context.Context, object T, options metav1.CreateOptions) (T, error) {
	return send(ctx, r.request(r.client.Post(), &options).Body(object), r.kind.New())
}

// Update replaces an object, if its resourceVersion is still the current one.
func (r *Resource[T, L]) Update(ctx context.Context, object T, options metav1.UpdateOptions) (T, error) {
	return send(ctx, r.request(r.client.Put(), &options).Name(object.GetName()).Body(object), r.kind.New())
}

// Delete removes an object.
func (r *Resource[T, L]) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	return r.request(r.client.Delete(), &metav1.GetOptions{}).Name(name).Body(&options).Do(ctx).Error()
}

// Patch changes an object, or a subresource of it.
func (r *Resource[T, L]) Patch(ctx context.Context, name string, kind types.PatchType, patch []byte,
	options metav1.PatchOptions, subresources ...string,
) (T, error) {
	return send(ctx, r.request(r.client.Patch(kind), &options).Name(name).SubResource(subresources...).Body(patch), r.kind.New())
}

// UpdateApproval replaces the approval subresource, which only signing requests have.
func (r *Resource[T, L]) UpdateApproval(ctx context.Context, name string, object T, options metav1.UpdateOptions) (T, error) {
	return send(ctx, r.request(r.client.Put(), &options).Name(name).SubResource("approval").Body(object), r.kind.New())
}

// UpdateStatus replaces the status subresource.
func (r *Resource[T, L]) UpdateStatus(ctx context.Context, object T, options metav1.UpdateOptions) (T, error) {
	return send(ctx, r.request(r.client.Put(), &options).Name(object.GetName()).SubResource("status").Body(object), r.kind.New())
}

// Apply sets the fields that object has, in the name of a field manager, and creates the object if need be.
// Unlike a create, it can be granted for one name. Without force, another manager's value is a conflict.
func (r *Resource[T, L]) Apply(ctx context.Context, object T, manager string, force bool) (T, error) {
	object.GetObjectKind().SetGroupVersionKind(r.kind.Resource.GroupVersion().WithKind(r.kind.Kind))
	body, _ := json.Marshal(object)
	return r.Patch(ctx, object.GetName(), types.ApplyPatchType, body, metav1.PatchOptions{FieldManager: manager, Force: &force})
}

// Evict asks for a pod's deletion within its disruption budget. The answer is 429 while that allows none.
func (r *Resource[T, L]) Evict(ctx context.Context, name string, uid types.UID) error {
	body := fmt.Appendf(nil, `{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":%q},"deleteOptions":{"preconditions":{"uid":%q}}}`, name, uid)
	return r.request(r.client.Post(), &metav1.CreateOptions{}).Name(name).SubResource("eviction").
		SetHeader("Content-Type", runtime.ContentTypeJSON).Body(body).Do(ctx).Error()
}

type objectPointer[T any] interface {
	*T
	listwatch.Object
}

type listPointer[T any] interface {
	*T
	listwatch.List
}

// TypeOf describes the kind whose object is a T, and whose list is an L.
func TypeOf[T, L any, PT objectPointer[T], PL listPointer[L]](resource schema.GroupVersionResource, kind string) Type[PT, PL] {
	return Type[PT, PL]{Resource: resource, Kind: kind, New: func() PT { return new(T) }, NewList: func() PL { return new(L) }}
}

// CSRs describes CertificateSigningRequests.
func CSRs() Type[*certv1.CertificateSigningRequest, *certv1.CertificateSigningRequestList] {
	return TypeOf[certv1.CertificateSigningRequest, certv1.CertificateSigningRequestList](
		certv1.SchemeGroupVersion.WithResource("certificatesigningrequests"), "CertificateSigningRequest")
}

// Nodes describes Nodes.
func Nodes() Type[*corev1.Node, *corev1.NodeList] {
	return TypeOf[corev1.Node, corev1.NodeList](corev1.SchemeGroupVersion.WithResource("nodes"), "Node")
}

// IsReady reports whether a Node's Ready condition is true.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

const metadataKind = "PartialObjectMetadata"

// NodeMetadata describes Nodes without their spec and status, which the API server then leaves out.
func NodeMetadata() Type[*metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList] {
	return TypeOf[metav1.PartialObjectMetadata, metav1.PartialObjectMetadataList](Nodes().Resource, metadataKind)
}

// EndpointSliceMetadata describes EndpointSlices without their endpoints.
func EndpointSliceMetadata() Type[*metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList] {
	resource := schema.GroupVersionResource{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	return TypeOf[metav1.PartialObjectMetadata, metav1.PartialObjectMetadataList](resource, metadataKind)
}

// Namespaces describes Namespaces.
func Namespaces() Type[*corev1.Namespace, *corev1.NamespaceList] {
	return TypeOf[corev1.Namespace, corev1.NamespaceList](corev1.SchemeGroupVersion.WithResource("namespaces"), "Namespace")
}

// Secrets describes Secrets.
func Secrets() Type[*corev1.Secret, *corev1.SecretList] {
	return TypeOf[corev1.Secret, corev1.SecretList](corev1.SchemeGroupVersion.WithResource("secrets"), "Secret")
}

// ConfigMaps describes ConfigMaps.
func ConfigMaps() Type[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return TypeOf[corev1.ConfigMap, corev1.ConfigMapList](corev1.SchemeGroupVersion.WithResource("configmaps"), "ConfigMap")
}

// Services describes Services.
func Services() Type[*corev1.Service, *corev1.ServiceList] {
	return TypeOf[corev1.Service, corev1.ServiceList](corev1.SchemeGroupVersion.WithResource("services"), "Service")
}

// Pods describes Pods.
func Pods() Type[*corev1.Pod, *corev1.PodList] {
	return TypeOf[corev1.Pod, corev1.PodList](corev1.SchemeGroupVersion.WithResource("pods"), "Pod")
}

// Claims describes PersistentVolumeClaims.
func Claims() Type[*corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaimList] {
	return TypeOf[corev1.PersistentVolumeClaim, corev1.PersistentVolumeClaimList](corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims"), "PersistentVolumeClaim")
}

// Volumes describes PersistentVolumes.
func Volumes() Type[*corev1.PersistentVolume, *corev1.PersistentVolumeList] {
	return TypeOf[corev1.PersistentVolume, corev1.PersistentVolumeList](corev1.SchemeGroupVersion.WithResource("persistentvolumes"), "PersistentVolume")
}

// Leases describes Leases.
func Leases() Type[*coordinationv1.Lease, *coordinationv1.LeaseList] {
	return TypeOf[coordinationv1.Lease, coordinationv1.LeaseList](coordinationv1.SchemeGroupVersion.WithResource("leases"), "Lease")
}

// Roles describes Roles.
func Roles() Type[*rbacv1.Role, *rbacv1.RoleList] {
	return TypeOf[rbacv1.Role, rbacv1.RoleList](rbacv1.SchemeGroupVersion.WithResource("roles"), "Role")
}

// RoleBindings describes RoleBindings.
func RoleBindings() Type[*rbacv1.RoleBinding, *rbacv1.RoleBindingList] {
	return TypeOf[rbacv1.RoleBinding, rbacv1.RoleBindingList](rbacv1.SchemeGroupVersion.WithResource("rolebindings"), "RoleBinding")
}
