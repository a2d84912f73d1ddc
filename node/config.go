package node

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/store"
)

// The prefixes of the two certificates' files in [Config.Dir], as the kubelet names them.
const (
	ClientPrefix  = "kubelet-client"
	ServingPrefix = "kubelet-server"
)

// Config describes a node. Dir is required, and so is Kubeconfig outside a pod.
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
	// HostKey, if set, signs each request for a client certificate: see package
	// hostkey. Proofs and certificates then go by the API server's clock.
	HostKey crypto.Signer
	// FollowCAs takes the cluster's CAs from [Node.SetCAs], and keeps them in Dir as [CAFile].
	FollowCAs bool

	// Addresses picks the names of the serving certificate.
	Addresses Addresses
	// NoServing keeps no serving certificate.
	NoServing bool
	// NoClient keeps no client certificate, and uses the credentials in Kubeconfig
	// as they are. With no Kubeconfig it uses the pod's service account.
	NoClient bool

	KeyType csr.KeyType
	// Keys, in place of KeyType, makes keys that need not be exportable.
	Keys keys.Provider
	// Lifetime is the one to ask for, of at least ten minutes. Zero leaves it to the signer.
	Lifetime time.Duration
	Window   jitter.Window
	// Keep is the number of generations of each certificate to keep. Zero means three.
	Keep int

	// Logger is slog.Default() if nil.
	Logger *slog.Logger
	// Dial, if set, opens the connections to the API server, as that of package fake does.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// Validate makes the checks of [New] that write and lock nothing. It reads the kubeconfigs.
func (c Config) Validate() error {
	_, _, err := c.prepare()
	return err
}

// prepare returns c with its defaults, and the kubeconfig to start from.
func (c Config) prepare() (Config, *kubeconfig.File, error) {
	c, err := c.complete()
	if err != nil {
		return c, nil, err
	}
	file, err := c.firstKubeconfig()
	if err == nil && c.NoClient {
		_, err = file.WithToken()
	}
	return c, file, err
}

// complete checks c, and returns it with its defaults and with absolute paths.
func (c Config) complete() (Config, error) {
	switch {
	case c.Dir == "":
		return c, errors.New("no folder for the certificates is named")
	case c.Kubeconfig == "" && !c.NoClient:
		return c, errors.New("no kubeconfig is named; name one, which a bootstrap will write if it is missing")
	case c.NoClient && c.NoServing:
		return c, errors.New("both certificates are turned off; keep at least one")
	case c.NoClient && c.HostKey != nil:
		return c, errors.New("a host key is for the client certificate, which is turned off; drop one")
	}
	var err error
	if c.Name == "" {
		if c.Name, err = os.Hostname(); err != nil {
			return c, fmt.Errorf("%w; give the node a name", err)
		}
	}
	c.Name = names.Node(c.Name)
	if len(validation.IsDNS1123Subdomain(c.Name)) > 0 {
		return c, fmt.Errorf("%q cannot be the name of a Node; use up to 253 of a-z, 0-9, dashes and dots, "+
			"with a letter or digit at each end and on each side of a dot", c.Name)
	}
	for _, path := range []*string{&c.Dir, &c.Kubeconfig, &c.BootstrapKubeconfig} {
		if *path != "" {
			if *path, err = filepath.Abs(*path); err != nil {
				return c, err
			}
		}
	}
	if c.Kubeconfig != "" && c.Kubeconfig == c.BootstrapKubeconfig || sameFile(c.Kubeconfig, c.BootstrapKubeconfig) {
		return c, errors.New("the kubeconfig would overwrite the bootstrap kubeconfig; name two files")
	}
	if c.Logger == nil {
		c.Logger = slog.Default()
	}
	// A device that is away must not keep the stored certificates from being served.
	if _, inDevice := c.HostKey.(keys.Checker); c.HostKey != nil && !inDevice {
		err = hostkey.CheckKey(c.HostKey.Public())
	}
	return c, errors.Join(err, c.Addresses.validate(), c.KeyType.Validate(), c.Window.Validate(), c.clientSpec().Validate())
}

func (c Config) files(prefix string) store.Config {
	return store.Config{Dir: c.Dir, Prefix: prefix, Keep: c.Keep, Keys: c.Keys}
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
