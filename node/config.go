package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/jitter"
)

// The prefixes of the two certificates' files in [Config.Dir], as the kubelet names them.
const (
	ClientPrefix  = "kubelet-client"
	ServingPrefix = "kubelet-server"
)

// Config describes a node. Dir and Kubeconfig are required.
type Config struct {
	// Name is the name of the Node object, in any letter case. The default is the host's name.
	Name string
	// Dir keeps the certificates.
	Dir string
	// Kubeconfig names the API server. It is written after a bootstrap, and then
	// points at the client certificate in Dir.
	Kubeconfig string
	// BootstrapKubeconfig has a token or certificate that may ask for a client
	// certificate. It is read afresh whenever the node has none that works.
	BootstrapKubeconfig string

	// Addresses picks the names of the serving certificate.
	Addresses Addresses
	// NoServing keeps no serving certificate.
	NoServing bool
	// NoClient keeps no client certificate, and uses the credentials in Kubeconfig as they are.
	NoClient bool

	KeyType csr.KeyType
	// Lifetime is a wish, of at least ten minutes. Zero leaves it to the signer.
	Lifetime time.Duration
	Window   jitter.Window
	// Keep is the number of generations of each certificate to keep. Zero means three.
	Keep int

	// Logger is slog.Default() if nil.
	Logger *slog.Logger
	// Dial, if set, opens the connections to the API server, as that of package fake does.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// complete checks c, and returns it with its defaults and with absolute paths.
func (c Config) complete() (Config, error) {
	switch {
	case c.Dir == "":
		return c, errors.New("no folder for the certificates is named")
	case c.Kubeconfig == "":
		return c, errors.New("no kubeconfig is named; name one, which a bootstrap will write if it is missing")
	case c.NoClient && c.NoServing:
		return c, errors.New("both certificates are turned off; keep at least one")
	}
	var err error
	if c.Name == "" {
		if c.Name, err = os.Hostname(); err != nil {
			return c, fmt.Errorf("%w; give the node a name", err)
		}
	}
	if c.Name = strings.ToLower(strings.TrimSpace(c.Name)); len(validation.IsDNS1123Subdomain(c.Name)) > 0 {
		return c, fmt.Errorf("%q cannot be the name of a Node; use letters, digits, dashes and dots", c.Name)
	}
	for _, path := range []*string{&c.Dir, &c.Kubeconfig, &c.BootstrapKubeconfig} {
		if *path != "" {
			if *path, err = filepath.Abs(*path); err != nil {
				return c, err
			}
		}
	}
	if c.Kubeconfig == c.BootstrapKubeconfig || sameFile(c.Kubeconfig, c.BootstrapKubeconfig) {
		return c, errors.New("the kubeconfig would overwrite the bootstrap kubeconfig; name two files")
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	return c, errors.Join(c.Addresses.validate(), c.KeyType.Validate(), c.Window.Validate(), c.clientSpec().Validate())
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
