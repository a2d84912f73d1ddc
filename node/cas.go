package node

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/manager"
)

// CAFile is the file in [Config.Dir] with the bundle that [Node.SetCAs] last had adopted.
// Until then it has the kubeconfig's CAs, so that other programs can always read it.
const CAFile = "cluster-ca.crt"

// Comments above the certificates in CAFile give its format, and the key of each CA that has left the bundle.
const (
	caFileHeader = "# certrotor/v1"
	retiredMark  = "# retired "
	standInMark  = "# from the kubeconfig"
)

func (c Config) caPath() string { return filepath.Join(c.Dir, CAFile) }

// SetCAs offers the cluster's CAs as PEM, and needs [Config.FollowCAs]. The node
// adopts them once a new connection has verified the API server under them; until
// then [Status.CAErr] says why not. They go into its connections and its kubeconfig.
// A CA that leaves the bundle is no longer trusted, even if a kubeconfig names it.
// An intermediate in the bundle is added to the chain of a certificate that lacks it.
func (n *Node) SetCAs(bundle []byte) error {
	if !n.config.FollowCAs {
		return errors.New("the node was not made with FollowCAs")
	}
	contents, err := pemfile.ParseBundle(bundle)
	if err == nil {
		n.completeChainsFrom(contents.Certificates)
		n.cas.offered.Store(&caBundle{cas: contents.Certificates})
	}
	return err
}

func (n *Node) completeChainsFrom(cas []*x509.Certificate) {
	for _, m := range []*manager.Manager{n.client, n.serving} {
		if m != nil {
			m.SetCAs(cas)
		}
	}
}

// CAs returns the CAs that the node verifies the API server with, as PEM.
func (n *Node) CAs() []byte { return slices.Clone(n.api.endpoint.Load().CA) }

type clusterCAs struct {
	offered latest.Value[caBundle]
	adopted atomic.Pointer[caBundle]
}

type caBundle struct {
	cas []*x509.Certificate
	// retired has the retiredLine of each CA that an earlier bundle had.
	retired []string
}

func retiredLine(ca *x509.Certificate) string {
	return fmt.Sprintf("%s%x", retiredMark, sha256.Sum256(ca.RawSubjectPublicKeyInfo))
}

func (b *caBundle) hasKeyOf(ca *x509.Certificate) bool {
	return slices.ContainsFunc(b.cas, func(own *x509.Certificate) bool {
		return bytes.Equal(own.RawSubjectPublicKeyInfo, ca.RawSubjectPublicKeyInfo)
	})
}

func (n *Node) loadCAs() {
	if !n.config.FollowCAs {
		return
	}
	data, readErr := pemfile.ReadFile(n.config.caPath())
	contents, err := pemfile.ParseBundle(data)
	if slices.Contains(contents.Text, standInMark) {
		return
	} else if err == nil {
		retired := slices.DeleteFunc(contents.Text, func(line string) bool { return !strings.HasPrefix(line, retiredMark) })
		n.cas.adopted.Store(&caBundle{contents.Certificates, retired})
	} else if !errors.Is(readErr, fs.ErrNotExist) {
		n.config.Logger.Warn("starting from the kubeconfig's CAs", "file", n.config.caPath(), "error", errors.Join(readErr, err))
	}
}

// writeStandInCAs leaves a failure to the first adoption, which reports it.
func (n *Node) writeStandInCAs() {
	if n.config.FollowCAs && n.cas.adopted.Load() == nil && len(n.CAs()) > 0 {
		_ = disk.Writer{}.WriteFile(n.config.caPath(), slices.Concat([]byte(caFileHeader+"\n"+standInMark+"\n"), n.CAs()), 0o644)
	}
}

// applyTo returns file with the adopted bundle. Of its own CAs it keeps those that
// no bundle has had, so that a kubeconfig can still lead to a rebuilt cluster.
func (c *clusterCAs) applyTo(file *kubeconfig.File) *kubeconfig.File {
	adopted := c.adopted.Load()
	if adopted == nil || file.Cluster.InsecureSkipTLSVerify {
		return file
	}
	own, _ := pemfile.ParseBundle(file.CA)
	unknown := slices.DeleteFunc(own.Certificates, func(ca *x509.Certificate) bool {
		return adopted.hasKeyOf(ca) || slices.Contains(adopted.retired, retiredLine(ca))
	})
	return file.WithCA(pemfile.EncodeBundle(slices.Concat(adopted.cas, unknown)))
}

func (c *kubeconfigController) adoptCAs(ctx context.Context) {
	offered, adopted := c.cas.offered.Load(), c.cas.adopted.Load()
	var err error
	if offered != nil && (adopted == nil || !slices.EqualFunc(offered.cas, adopted.cas, (*x509.Certificate).Equal)) {
		err = c.adopt(ctx, offered.cas)
	}
	if ctx.Err() != nil {
		return
	}
	if c.adoption.finish(err) {
		c.updateStatus(func(s *Status) { s.CAErr = err })
		if err != nil {
			c.config.Logger.Warn("keeping the present CAs", "error", err)
		}
	}
}

func (c *kubeconfigController) adopt(ctx context.Context, cas []*x509.Certificate) error {
	used, bundle := c.api.endpoint.Load().File, pemfile.EncodeBundle(cas)
	if !bytes.Equal(bundle, used.CA) {
		// The connections that are open may be older than the server's certificate.
		// A handshake proves all that the bundle is for, and does not wait in a busy server's queue.
		candidate, err := c.endpointOf(used.WithCA(bundle))
		if err == nil {
			err = c.api.Handshake(ctx, candidate.target(c.ownCertificate()))
		}
		if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return fmt.Errorf("the API server does not verify under the new CA bundle: %w", unverified.Err)
		} else if err != nil {
			return fmt.Errorf("cannot check the new CA bundle against the API server: %w", err)
		}
	}
	previous, next := c.cas.adopted.Load(), &caBundle{cas: cas}
	if previous == nil {
		first, _ := pemfile.ParseBundle(used.CA)
		previous = &caBundle{cas: first.Certificates}
	}
	next.retired = slices.Clone(previous.retired)
	for _, ca := range previous.cas {
		if !next.hasKeyOf(ca) && !slices.Contains(next.retired, retiredLine(ca)) {
			next.retired = append(next.retired, retiredLine(ca))
		}
	}
	header := strings.Join(slices.Concat([]string{caFileHeader}, next.retired, []string{""}), "\n")
	if err := (disk.Writer{}).WriteFile(c.config.caPath(), append([]byte(header), bundle...), 0o644); err != nil {
		return fmt.Errorf("cannot store the new CA bundle: %w", err)
	}
	c.cas.adopted.Store(next)
	c.moveToFile(used)
	c.config.Logger.Info("adopted the cluster's CAs", "cas", len(cas))
	return nil
}
