package trust

import (
	"log/slog"
	"time"

	"k8s.io/client-go/rest"
)

// DefaultOverlap is how long a CA stays in a caBundle after it has left the sources.
const DefaultOverlap = time.Hour

// A Source names PEM certificates to read, in one of these forms:
//
//	file:PATH
//	configmap:NAMESPACE/NAME/KEY
//	secret:NAMESPACE/NAME/KEY
//	clustertrustbundle:SIGNER
type Source string

// A Target names a place for the bundle, in one of these forms:
//
//	file:PATH
//	sftp://USER@HOST[:PORT]/PATH
//	mutatingwebhook:NAME
//	validatingwebhook:NAME
//	crd:NAME
//	apiservice:NAME
type Target string

// Config describes a [Syncer]. It needs at least one source. Without a
// target, it only follows them for [Syncer.Bundle].
type Config struct {
	Sources []Source
	Targets []Target
	// Overlap is how long a CA stays in caBundle targets after it has left the
	// sources. Nil means [DefaultOverlap]; zero is for a compromised CA.
	Overlap *time.Duration
	// Cluster returns the credentials. It is called only if a source or a target is in
	// the cluster: by [New], and again before requests, so that a replaced token takes
	// effect. The default is [rest.InClusterConfig].
	Cluster func() (*rest.Config, error)
	// SSHKeyFile is the private key for SFTP targets. The default is the first
	// of id_ed25519, id_ecdsa and id_rsa in ~/.ssh. It is read for each connection.
	SSHKeyFile string
	// KnownHostsFile has the host keys of SFTP targets. The default is
	// ~/.ssh/known_hosts. It is read for each connection.
	KnownHostsFile string
	// Logger defaults to slog.Default().
	Logger *slog.Logger
}
