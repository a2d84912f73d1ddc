package kube

import (
	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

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

const metadataKind = "PartialObjectMetadata"

// NodeMetadata describes Nodes without their spec and status, which the API server then leaves out.
func NodeMetadata() Type[*metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList] {
	return TypeOf[metav1.PartialObjectMetadata, metav1.PartialObjectMetadataList](Nodes().Resource, metadataKind)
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

// Roles describes Roles.
func Roles() Type[*rbacv1.Role, *rbacv1.RoleList] {
	return TypeOf[rbacv1.Role, rbacv1.RoleList](rbacv1.SchemeGroupVersion.WithResource("roles"), "Role")
}

// RoleBindings describes RoleBindings.
func RoleBindings() Type[*rbacv1.RoleBinding, *rbacv1.RoleBindingList] {
	return TypeOf[rbacv1.RoleBinding, rbacv1.RoleBindingList](rbacv1.SchemeGroupVersion.WithResource("rolebindings"), "RoleBinding")
}
