package approver

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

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
