package trust

import (
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/trust/internal/cabundle"
	"github.com/certrotor/certrotor/trust/internal/localfile"
	"github.com/certrotor/certrotor/trust/internal/object"
	"github.com/certrotor/certrotor/trust/internal/sftp"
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

// A builder turns the names of sources and targets into working ones.
type builder struct {
	config      Config
	overlap     time.Duration
	conn        *kube.Conn
	sourceFiles []string
}

func (b *builder) source(name Source) (source, error) {
	switch kind, place, _ := strings.Cut(string(name), ":"); strings.ToLower(kind) {
	case "file":
		path, err := localPath(place)
		b.sourceFiles = append(b.sourceFiles, path)
		return fileSource(path), err
	case "configmap":
		return newKeySource(b, kube.ConfigMaps(), place, configMapValue)
	case "secret":
		return newKeySource(b, kube.Secrets(), place, secretValue)
	case "clustertrustbundle":
		return newSignerSource(b, place)
	}
	return nil, errors.New("write it as file:PATH, configmap:NAMESPACE/NAME/KEY, secret:NAMESPACE/NAME/KEY or clustertrustbundle:SIGNER")
}

func (b *builder) target(name Target, log *slog.Logger) (target, error) {
	kind, place, _ := strings.Cut(string(name), ":")
	switch strings.ToLower(kind) {
	case "file":
		path, err := localPath(place)
		if err == nil && slices.Contains(b.sourceFiles, path) {
			err = errors.New("it is also a source, so no CA could ever leave it; write to another file")
		}
		return &localfile.Target{Path: path}, err
	case "sftp":
		return sftp.New(place, b.config.SSHKeyFile, b.config.KnownHostsFile)
	}
	objectKind, ok := cabundle.KindOf(strings.ToLower(kind))
	if !ok {
		return nil, errors.New("write it as file:PATH, sftp://USER@HOST[:PORT]/PATH, mutatingwebhook:NAME, validatingwebhook:NAME, crd:NAME or apiservice:NAME")
	}
	if err := object.CheckName(place); err != nil {
		return nil, err
	}
	conn, err := b.connect()
	if err != nil {
		return nil, err
	}
	return cabundle.New(conn, objectKind, place, b.overlap, log), nil
}

func (b *builder) connect() (*kube.Conn, error) {
	if b.conn != nil {
		return b.conn, nil
	}
	credentials := b.config.Cluster
	if credentials == nil {
		credentials = rest.InClusterConfig
	}
	var err error
	b.conn, err = kube.Open(credentials)
	return b.conn, err
}

// localPath also takes what follows "file:" in a URL, such as ///C:/k/ca.crt.
func localPath(path string) (string, error) {
	if path == "" {
		return "", errors.New("the path is missing")
	}
	if rooted, isURL := strings.CutPrefix(path, "///"); isURL {
		path = rooted
		if !filepath.IsAbs(path) {
			path = "/" + path
		}
	}
	return filepath.Abs(path)
}

// withoutUser makes a refused name fit to print: it may be a URL with a password.
func withoutUser(name string) string {
	scheme, address, _ := strings.Cut(name, ":")
	if at := strings.LastIndex(address, "@"); at >= 0 && strings.Contains(address[:at], ":") {
		return scheme + "://…" + address[at:]
	}
	return name
}
