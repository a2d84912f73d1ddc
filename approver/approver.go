// Package approver decides requests to the kubernetes.io/kubelet-serving
// signer, which Kubernetes never approves by itself.
//
// It approves a request from the node in the subject, for names that the
// operator allows and that this Node alone lists in its status. It denies a
// request that can never qualify. Any other request waits, and is judged again
// when the cause changes.
//
// A node writes its own status, so the lists in [Config] are the real guard.
//
// With [Config.Hosts] it also decides kubelets' client requests, by each host's own key.
// With [Config.Custom] it decides those of a signer of your own instead.
//
// docs/approver.md and docs/hosts.md have the rules and the reasons; see also docs/threat-model.md.
//
// # Readiness and limits
//
// The approver judges only while its lists are complete and its watches are open. It notices within ten seconds that the API server hangs.
//
// Whoever can file a CSR chooses its size and their number. So requesters take turns, and each may have 16 MiB of undecided CSRs,
// or about 10,000. A CSR above 8 KiB is read again for its verdict, and one with a name above 1 KiB stays pending. At most 16 writes run at once.
package approver

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"sync/atomic"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/certrotor/certrotor/internal/pin"
)

// An Approver watches requests and Nodes, and makes no API read for a usual request.
// Any number with the same Config may run at once: only one verdict is written.
type Approver struct {
	config  Config
	policy  *policy
	stats   *stats
	running atomic.Bool
}

// New checks config, and starts nothing.
func New(config Config) (*Approver, error) {
	if config.Requests == nil || config.Nodes == nil {
		return nil, errors.New("an approver needs clients for Requests and Nodes")
	}
	if h := config.Hosts; h != nil && (h.Pins == nil || h.Revocations == nil || h.Namespaces == nil) {
		return nil, errors.New("an approver with Hosts needs clients for Pins, Revocations and Namespaces")
	}
	policy, err := newPolicy(config)
	if err != nil {
		return nil, err
	}
	if config.Custom == nil && config.Services == nil && !policy.reservesAnIP() {
		return nil, errors.New("an approver must know the API server's Service IP: set Services, or put that IP in Reserved")
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return &Approver{config: config, policy: policy, stats: newStats(config.Hosts != nil)}, nil
}

// Run judges requests until ctx ends, and then returns nil. It retries after
// every error of the API; the log and [Approver.Status] report those.
func (a *Approver) Run(ctx context.Context) error {
	if !a.running.CompareAndSwap(false, true) {
		return errors.New("the approver is already running")
	}
	defer a.running.Store(false)
	defer a.stats.stop()
	a.warnOfLifetimeLimit()
	newLoop(a).run(ctx)
	return nil
}

func (a *Approver) warnOfLifetimeLimit() {
	if a.config.MaxLifetime == 0 || a.config.issuer() != nil {
		return
	}
	a.config.Logger.Warn("a CSR that names no lifetime is denied; certrotor agents ask again with the limit, but a kubelet cannot, "+
		"so name each kubelet in --max-lifetime-exempt", "limit", a.config.MaxLifetime, "exempt", a.config.MaxLifetimeExempt)
	if a.config.Hosts == nil && a.config.Custom == nil {
		a.config.Logger.Warn("the limit covers serving certificates only; without --hosts, kube-controller-manager approves the client certificates")
	}
}

// Status returns a snapshot. It is safe to call at any time, from any goroutine.
func (a *Approver) Status() Status { return a.stats.snapshot() }

// DefaultMaxLifetime admits a request for a year, leap or not.
const DefaultMaxLifetime = 366 * 24 * time.Hour

// Config says what an [Approver] allows, and how it reaches the cluster.
type Config struct {
	// Requests and Nodes are required.
	Requests RequestClient
	Nodes    NodeClient
	// Services tells the API server's Service IP, which is never approved.
	// Nothing is judged until it is known. Services may be nil only if Reserved
	// holds that IP.
	Services ServiceClient
	// Ping, if set, is called every five seconds, and nothing is judged while it
	// fails. It should make a cheap request, such as for /version. Without it, an
	// API server that hangs goes unnoticed until the connection times out.
	Ping func(context.Context) error
	// Hosts, if set, has client requests decided too.
	Hosts *Hosts
	// Custom, if set, takes the place of Services, Hosts, AllowCIDRs, AllowDNS and Resolver.
	Custom *Custom

	// AllowCIDRs holds the ranges of the IPs that may be approved. It is required.
	AllowCIDRs []netip.Prefix
	// AllowDNS holds regular expressions, one of which must match the whole of
	// each DNS name, in any letter case and without a final dot. In them, {node}
	// is the node's name taken literally. Empty means {node}.
	AllowDNS []string
	// Reserved holds further IPs and DNS names that are never approved. Those in the
	// certificate that the API server shows to the clients above need no entry: only
	// a Node with the label node-role.kubernetes.io/control-plane gets them.
	Reserved []string
	// MaxLifetime bounds the lifetime of what is approved, so a CSR that names none is
	// denied. A manager then asks again with this lifetime, and a kubelet cannot. Zero
	// allows up to [DefaultMaxLifetime], and leaves a CSR that names none to the signer.
	MaxLifetime time.Duration
	// MaxLifetimeExempt is a regular expression for the whole names of nodes whose
	// CSRs may name no lifetime. Empty means none.
	MaxLifetimeExempt string
	// Resolver, if set, makes a request wait until each DNS name in it resolves
	// only to IPs that the node could have approved.
	Resolver Resolver

	// DryRun logs and counts verdicts, and writes none.
	DryRun bool
	// NeverDeny logs and counts denials, and leaves those requests pending.
	NeverDeny bool
	// Logger gets each verdict with its reason. Nil means [slog.Default].
	Logger *slog.Logger
}

func (c Config) signerName() string {
	if c.Custom != nil {
		return c.Custom.SignerName
	}
	return certv1.KubeletServingSignerName
}

// issuer is nil for an approver that signs nothing.
func (c Config) issuer() Issuer { return cmp.Or(c.Custom, new(Custom)).Issuer }

// RequestClient is satisfied by a clientset's CertificatesV1().CertificateSigningRequests().
type RequestClient interface {
	List(context.Context, metav1.ListOptions) (*certv1.CertificateSigningRequestList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
	UpdateApproval(ctx context.Context, name string, request *certv1.CertificateSigningRequest,
		options metav1.UpdateOptions) (*certv1.CertificateSigningRequest, error)
}

// NodeClient is satisfied by a clientset's CoreV1().Nodes().
type NodeClient interface {
	List(context.Context, metav1.ListOptions) (*corev1.NodeList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// ServiceClient is satisfied by a clientset's CoreV1().Services("default").
type ServiceClient interface {
	List(context.Context, metav1.ListOptions) (*corev1.ServiceList, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Resolver is satisfied by [net.DefaultResolver]. It is called from many goroutines at once.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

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
