package approver

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/hosts/pin"
)

// HostsNamespace is where deploy/hosts and "certrotor hosts" keep pins and revocations.
const HostsNamespace = pin.Namespace

// Hosts has an [Approver] decide requests to kubernetes.io/kube-apiserver-client-kubelet.
// It approves one that carries a proof by the key pinned for its node, and no
// request of either kind from a revoked node. Pins, Revocations and Namespaces are required.
type Hosts struct {
	Pins        PinClient
	Revocations RevocationClient
	// Namespaces tells the UID of kube-system, by which a proof names the cluster.
	Namespaces NamespaceClient
	// Roles lets the approver list the certificates that may write under a name that
	// was revoked or removed before. Without it, a CSR for such a name waits.
	Roles RoleClient

	// RequireKeys keeps a Node that has no pin from renewing its own certificate,
	// unless it is among PlainKubelets.
	RequireKeys bool
	// FirstUse pins the key of a name that has no pin, if there is no Node of that
	// name, or if the request comes from that node's own valid certificate.
	FirstUse bool
	// PlainKubelets is a regular expression for the whole names of nodes that need
	// no proof while they have no pin. A bootstrap token can become any of them
	// whose Node is not Ready, or under FirstUse any that has no Node. Empty means none.
	PlainKubelets string
}

// PinClient is satisfied by a clientset's CoreV1().ConfigMaps(HostsNamespace).
type PinClient interface {
	List(context.Context, metav1.ListOptions) (*corev1.ConfigMapList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
	Create(context.Context, *corev1.ConfigMap, metav1.CreateOptions) (*corev1.ConfigMap, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions,
		subresources ...string) (*corev1.ConfigMap, error)
}

// RevocationClient is satisfied by a clientset's CoreV1().Secrets(HostsNamespace).
type RevocationClient interface {
	List(context.Context, metav1.ListOptions) (*corev1.SecretList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// NamespaceClient is satisfied by a clientset's CoreV1().Namespaces().
type NamespaceClient interface {
	Get(context.Context, string, metav1.GetOptions) (*corev1.Namespace, error)
}

// RoleClient is satisfied by a clientset's RbacV1().Roles(HostsNamespace).
type RoleClient interface {
	Get(context.Context, string, metav1.GetOptions) (*rbacv1.Role, error)
	Update(context.Context, *rbacv1.Role, metav1.UpdateOptions) (*rbacv1.Role, error)
}
