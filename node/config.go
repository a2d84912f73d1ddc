package node

import (
	"bytes"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/wallclock"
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
	// Rescue, if set, gets the request for a client certificate while the node has no valid one.
	// It is for a host without which the API server cannot start.
	Rescue csr.Client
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
	if c.Kubeconfig != "" && disk.SamePath(c.Kubeconfig, c.BootstrapKubeconfig) {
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

// firstKubeconfig returns the kubeconfig, or the bootstrap kubeconfig if that can stand in for it.
func (c Config) firstKubeconfig() (*kubeconfig.File, error) {
	file, err := readKubeconfig(c.Kubeconfig)
	switch {
	case err == nil:
		return file, nil
	case c.Kubeconfig == "":
		return nil, fmt.Errorf("no kubeconfig is named, and there is no pod's service account: %w", err)
	case c.NoClient:
		return nil, fmt.Errorf("%w; with no client certificate to keep, the kubeconfig must work as it is", err)
	case c.BootstrapKubeconfig == "":
		return nil, fmt.Errorf("%w; correct the kubeconfig, or name a bootstrap kubeconfig", err)
	}
	if file, err = kubeconfig.Read(c.BootstrapKubeconfig); err != nil {
		return nil, fmt.Errorf("%w; the bootstrap kubeconfig must name a server until there is a usable %s", err, c.Kubeconfig)
	}
	if info, err := os.Stat(c.Kubeconfig); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file; name a file for the kubeconfig", c.Kubeconfig)
	}
	return file, nil
}

func readKubeconfig(path string) (*kubeconfig.File, error) {
	if path == "" {
		return kubeconfig.InCluster()
	}
	return kubeconfig.Read(path)
}

// read returns a kubeconfig with the CAs that the node follows.
func (n *Node) read(path string) (*kubeconfig.File, error) {
	file, err := readKubeconfig(path)
	if err != nil {
		return nil, err
	}
	return n.cas.applyTo(file), nil
}

func (n *Node) logLeftOut(file *kubeconfig.File) {
	if file.LeftOut != nil {
		n.config.Logger.Warn("leaving a CA out", "file", file.Path, "error", file.LeftOut)
	}
}

// namesStore reports whether file's certificate is in the client certificate's own files.
func (c Config) namesStore(file *kubeconfig.File) bool {
	path, files := file.User.ClientCertificate, c.files(ClientPrefix)
	return !c.NoClient && path != "" && (files.Holds(path) || disk.SamePath(path, files.CurrentPath()))
}

// pairOutsideStore returns file's certificate, unless that is the client manager's to read.
func (c Config) pairOutsideStore(file *kubeconfig.File) (*tls.Certificate, error) {
	if c.namesStore(file) {
		return nil, nil
	}
	return file.Pair()
}

// pollFiles tells of each change to the kubeconfigs and the files that they
// name. It polls, because file events would stop testing/synctest's clock.
func (n *Node) pollFiles(ctx context.Context, changed latest.Wakeup) {
	for seen := n.fileDates(); ctx.Err() == nil; {
		period := wallclock.FilePoll
		if n.api.lastErr.Load() != nil || n.isBootstrapping() {
			period = time.Second
		}
		wallclock.Sleep(ctx, period)
		if now := n.fileDates(); !slices.Equal(now, seen) {
			seen = now
			changed.Send()
		}
	}
}

func (n *Node) fileDates() (dates []int64) {
	paths := append(n.api.endpoint.Load().Paths(), n.config.Kubeconfig, n.config.BootstrapKubeconfig)
	if tried := n.enrolment.tried.Load(); tried != nil && tried.file != nil {
		paths = append(paths, tried.file.Paths()...)
	}
	for _, path := range paths {
		dates = append(dates, modified(path))
	}
	return dates
}

// modified returns zero for a file that is missing.
func modified(path string) (unixNano int64) {
	if info, err := os.Stat(path); err == nil {
		return info.ModTime().UnixNano()
	}
	return 0
}

func (c Config) subject() pkix.Name {
	return pkix.Name{CommonName: names.NodeUser + c.Name, Organization: []string{"system:nodes"}}
}

func (c Config) clientSpec() csr.Spec {
	return csr.Spec{SignerName: certv1.KubeAPIServerClientKubeletSignerName, Lifetime: c.Lifetime}
}

func (c Config) servingSpec() csr.Spec {
	return csr.Spec{SignerName: certv1.KubeletServingSignerName, Lifetime: c.Lifetime}
}

// owns reports whether pair is this node's. On a cloned image it is not.
func (c Config) owns(pair *tls.Certificate) bool { return pair != nil && nodeOf(pair.Leaf) == c.Name }

// nodeOf returns the node that cert names, if any.
func nodeOf(cert *x509.Certificate) string {
	if cert == nil {
		return ""
	}
	return names.NodeOf(cert.Subject)
}

// ownCertificate returns the client certificate if it is valid and this node's.
func (n *Node) ownCertificate() *tls.Certificate {
	if n.client != nil {
		if pair := n.client.Current(); n.config.owns(pair) {
			return pair
		}
	}
	return nil
}

// followIssuer replaces a serving certificate from a CA that the cluster has left
// behind, which shows first in a new client certificate.
func (n *Node) followIssuer(ctx context.Context, previous *x509.Certificate) {
	for range latest.Changes(ctx, n.client.Changed) {
		if client := n.ownCertificate(); client != nil {
			if serving := n.serving.Current(); serving != nil && n.leftBehind(serving.Leaf, previous, client.Leaf) {
				n.serving.SetRejected(serving, errors.New("the cluster signs with a new CA"))
			}
			previous = client.Leaf
		}
	}
}

// leftBehind allows for a cluster that signs the two certificates with two CAs.
func (n *Node) leftBehind(serving, previous, client *x509.Certificate) bool {
	signedServing := func(other *x509.Certificate) bool { return sameIssuer(other, serving) }
	switch {
	case signedServing(client):
		return false
	case previous != nil && !sameIssuer(previous, client):
		// One from a CA of its own that was renewed with the client certificate stays.
		return signedServing(previous) || client.NotBefore.Sub(serving.NotBefore) > time.Minute
	}
	// A restart forgets the previous one. The older generations may show it, and
	// a rebuilt cluster's CA tends to keep its name.
	return !serving.NotBefore.After(client.NotBefore) &&
		(bytes.Equal(serving.RawIssuer, client.RawIssuer) || slices.ContainsFunc(store.Generations(n.config.files(ClientPrefix)), signedServing))
}

func sameIssuer(a, b *x509.Certificate) bool {
	return bytes.Equal(a.RawIssuer, b.RawIssuer) && bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId)
}
