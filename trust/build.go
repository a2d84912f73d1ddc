package trust

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
)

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
		return newKeySource(b, configMaps(), place, configMapValue)
	case "secret":
		return newKeySource(b, secrets(), place, secretValue)
	case "clustertrustbundle":
		return newSignerSource(b, place)
	}
	return nil, errors.New("write it as file:PATH, configmap:NAMESPACE/NAME/KEY, secret:NAMESPACE/NAME/KEY or clustertrustbundle:SIGNER")
}

func (b *builder) target(name Target) (target, error) {
	kind, place, _ := strings.Cut(string(name), ":")
	switch kind = strings.ToLower(kind); kind {
	case "file":
		path, err := localPath(place)
		if err == nil && slices.Contains(b.sourceFiles, path) {
			err = errors.New("it is also a source, so no CA could ever leave it; write to another file")
		}
		return fileTarget(path), err
	case "sftp":
		return newSFTPTarget(place, sshFiles{key: b.config.SSHKeyFile, knownHosts: b.config.KnownHostsFile})
	}
	if holder, ok := holderOf(kind); ok {
		return newCABundleTarget(b, holder, place)
	}
	return nil, errors.New("write it as file:PATH, sftp://USER@HOST[:PORT]/PATH, mutatingwebhook:NAME, validatingwebhook:NAME, crd:NAME or apiservice:NAME")
}

func (b *builder) connect() (*kube.Conn, error) {
	if b.conn != nil {
		return b.conn, nil
	}
	credentials := b.config.Cluster
	if credentials == nil {
		credentials = rest.InClusterConfig
	}
	config, err := credentials()
	if err == nil {
		b.conn, err = kube.Connect(config)
	}
	return b.conn, err
}

// localPath also takes what follows "file:" in a URL, such as ///C:/k/ca.crt.
func localPath(path string) (string, error) {
	if path == "" {
		return "", errors.New("the path is missing")
	}
	if rooted, isURL := strings.CutPrefix(path, "///"); isURL {
		if path = rooted; !filepath.IsAbs(path) {
			path = "/" + path
		}
	}
	return filepath.Abs(path)
}

// checkName keeps a name to one segment of an API path.
func checkName(name string) error {
	if name == "" {
		return errors.New("the name is missing")
	}
	if problems := rest.IsValidPathSegmentName(name); problems != nil {
		return fmt.Errorf("the name %s", problems[0])
	}
	return nil
}

// withoutUser makes a refused name fit to print: it may be a URL with a password.
func withoutUser(name string) string {
	scheme, address, _ := strings.Cut(name, ":")
	if at := strings.LastIndex(address, "@"); at >= 0 && strings.Contains(address[:at], ":") {
		return scheme + "://…" + address[at:]
	}
	return name
}
