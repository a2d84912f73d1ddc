package node

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/manager"
)

// passingFault is how long a failure must last before the controller looks into it.
const passingFault = 5 * time.Second

// The kubeconfigController is the one goroutine that moves the node's apiClient, and that writes
// the files which say where it leads.
type kubeconfigController struct {
	*Node
	// enrolled is the bootstrap that the apiClient followed last.
	enrolled *kubeconfig.File
	// rejected is the client certificate that the API server refuses.
	rejected *tls.Certificate

	failures             retry.Counter
	examineAt            <-chan time.Time
	adoption, publishing step
}

// A step is work that is tried again after a failure.
type step struct {
	retry.Counter
	retry.Fault
	again <-chan time.Time
}

// finish reports whether the outcome is news.
func (s *step) finish(err error) bool {
	s.again = nil
	if err == nil {
		s.Reset()
	} else {
		s.again = time.After(s.Fail())
	}
	return s.Set(err)
}

func (n *Node) keepKubeconfig(ctx context.Context, filesChanged latest.Wakeup) {
	c := kubeconfigController{Node: n, failures: retry.Counter{Backoff: jitter.Backoff{Min: passingFault, Max: jitter.APIBackoff().Max}}}
	c.removeLeftovers()
	for {
		last, enrolled, offered := ctx.Err() != nil, n.enrolment.file.Changed(), n.cas.offered.Changed()
		var clientChanged <-chan struct{}
		if n.client != nil {
			clientChanged = n.client.StatusChanged()
		}
		c.followEnrolment()
		c.adoptCAs(ctx)
		c.publishKubeconfig()
		if last {
			return
		}
		for idle := true; idle; {
			lastErrChanged := n.api.lastErr.Changed()
			c.followLastErr()
			idle = false
			select {
			case <-lastErrChanged:
				idle = true
			case <-filesChanged:
				n.supersedeBootstrap()
				c.examine(ctx)
			case <-c.examineAt:
				c.examineAt = nil
				c.examine(ctx)
			case <-ctx.Done():
			case <-enrolled:
			case <-offered:
			case <-clientChanged:
			case <-c.adoption.again:
			case <-c.publishing.again:
			}
		}
	}
}

func (c *kubeconfigController) moveTo(next *endpoint) {
	old := c.api.endpoint.Load()
	if next.SameServer(old.File) && !c.config.NoClient {
		next.config = old.config // The connections stay.
	}
	if fmt.Sprint(next.LeftOut) != fmt.Sprint(old.LeftOut) {
		c.logLeftOut(next.File)
	}
	c.api.endpoint.Store(next)
	c.updateStatus(func(*Status) {})
}

func (c *kubeconfigController) moveToFile(file *kubeconfig.File) {
	if next, err := c.endpointOf(c.cas.applyTo(file)); err == nil {
		c.moveTo(next)
	}
}

// followEnrolment moves to the server that took a bootstrap request.
func (c *kubeconfigController) followEnrolment() {
	if file := c.enrolment.file.Load(); file != c.enrolled {
		c.enrolled = file
		c.moveToFile(file)
	}
	if used := c.enrolment.api.Load(); used != nil && !c.isBootstrapping() {
		used.CloseIdleConnections()
	}
}

func (c *kubeconfigController) followLastErr() {
	switch {
	case c.api.lastErr.Load() == nil:
		c.failures.Reset()
		c.examineAt = nil
		c.reject(nil, nil)
	case c.examineAt == nil:
		c.examineAt = time.After(c.failures.Fail())
	}
}

func (c *kubeconfigController) reject(pair *tls.Certificate, cause error) {
	if c.rejected != pair {
		c.rejected = pair
		c.client.SetRejected(pair, cause)
	}
}

// examine looks for a better endpoint: the cluster may have moved, have a new CA,
// or have been rebuilt. It sends nothing during a plain outage.
func (c *kubeconfigController) examine(ctx context.Context) {
	moved := c.followEdit(ctx)
	lastErr, pair := c.api.lastErr.Load(), c.ownCertificate()
	if moved || lastErr == nil || pair == nil || pair == c.rejected {
		return
	}
	other := c.bootstrapEndpoint(*lastErr)
	if other == nil && !isRefusal(*lastErr) {
		return
	}
	// The failure may be over, or have been one caller's own time-out.
	failure := c.probe(ctx, c.api)
	if isRefusal(failure) {
		c.reject(pair, failure)
	} else if failure != nil && other != nil {
		switch err := c.try(ctx, other); {
		case isRefusal(err):
			c.reject(pair, fmt.Errorf("%s names a new cluster: %w", other.Path, err))
		case err == nil:
			c.config.Logger.Info("moving to the API server of the bootstrap kubeconfig", "file", other.Path, "error", failure)
			c.moveTo(other)
		}
	}
}

// followEdit takes up an edit of the apiClient's kubeconfig, or of a file that it
// names, unless that would leave an endpoint that works for one that does not.
func (c *kubeconfigController) followEdit(ctx context.Context) (moved bool) {
	old := c.api.endpoint.Load()
	file, err := c.read(old.Path)
	if err != nil {
		return false
	}
	next, err := c.endpointOf(file)
	if err != nil || next.SameServer(old.File) && (!c.config.NoClient || next.SameUser(old.File) && samePair(next.pair, old.pair)) {
		return false
	}
	if err := c.try(ctx, next); err != nil {
		if c.api.lastErr.Load() == nil {
			return false
		}
		if err := c.probe(ctx, c.api); err == nil {
			return false
		}
	}
	c.moveTo(next)
	return true
}

// bootstrapEndpoint returns the bootstrap kubeconfig's endpoint, if that may cure the failure.
func (c *kubeconfigController) bootstrapEndpoint(lastErr error) *endpoint {
	path := c.config.BootstrapKubeconfig
	// An outage alone is no reason to go back to an older file's server.
	if path == "" || !isUntrusted(lastErr) && modified(path) <= modified(c.config.Kubeconfig) {
		return nil
	}
	file, err := c.read(path)
	if err != nil || file.SameServer(c.api.endpoint.Load().File) {
		return nil
	}
	other, err := c.endpointOf(file)
	if err != nil {
		return nil
	}
	return other
}

func samePair(a, b *tls.Certificate) bool {
	return a == b || a != nil && b != nil && a.Leaf.Equal(b.Leaf)
}

// publishKubeconfig keeps the kubeconfig usable for kubectl.
func (c *kubeconfigController) publishKubeconfig() {
	if c.client == nil {
		return
	}
	status := c.client.Status()
	unusable := slices.Contains([]manager.Reason{manager.Expired, manager.Bootstrapped, manager.Rejected}, status.Reason)
	// A certificate that began in PREFIX.crt has no current file until it rotates.
	stored := status.StoreErr == nil && modified(c.config.files(ClientPrefix).CurrentPath()) != 0
	if unusable || !stored || nodeOf(status.Certificate) != c.config.Name {
		return
	}
	err := c.updateKubeconfig()
	if c.publishing.finish(err) {
		c.updateStatus(func(s *Status) { s.KubeconfigErr = err })
		if err != nil {
			c.config.Logger.Error("cannot write the kubeconfig; going on, and retrying the write", "error", err)
		}
	}
}

func (c *kubeconfigController) updateKubeconfig() error {
	path, used := c.config.Kubeconfig, c.api.endpoint.Load().File
	old, err := kubeconfig.Read(path)
	ours := err == nil && c.namesCurrentFile(old)
	switch {
	case ours && (used.Path == path || old.SameServer(used)):
		// An edit of the server stays, whether or not the apiClient has followed it.
		if wanted := c.cas.applyTo(old); !bytes.Equal(wanted.CA, old.CA) {
			return c.writeKubeconfig(wanted, false)
		}
	case err == nil && used.Path == path && c.worksByItself(old):
	case err != nil && used.Path == path && c.worksByItself(used):
		// Its owner may be in the middle of writing it.
	case errors.Is(err, fs.ErrPermission):
		return err
	default:
		if err := c.writeKubeconfig(used, !ours); err != nil {
			return err
		}
		old, _ = kubeconfig.Read(path)
	}
	if old != nil && (used.Path != path || !old.SameUser(used) && old.SameServer(used)) {
		c.moveToFile(old)
	}
	return nil
}

// namesCurrentFile is false for the store's other files, which a rotation leaves behind.
func (c *kubeconfigController) namesCurrentFile(file *kubeconfig.File) bool {
	return disk.SamePath(file.User.ClientCertificate, c.config.files(ClientPrefix).CurrentPath())
}

// worksByItself reports whether someone else keeps file's credentials valid. Nobody renews an embedded node certificate.
func (c *kubeconfigController) worksByItself(file *kubeconfig.File) bool {
	pair, _ := c.config.pairOutsideStore(file)
	embedded := len(file.User.ClientCertificateData) > 0
	return file.HasToken() || pair != nil && (nodeOf(pair.Leaf) == "" || c.config.owns(pair) && !embedded)
}

const backupMark = ".replaced-"

// writeKubeconfig keeps all of from's cluster, such as tls-server-name and proxy-url.
func (c *kubeconfigController) writeKubeconfig(from *kubeconfig.File, keepOld bool) error {
	path, pair := c.kubeconfigTarget(), c.config.files(ClientPrefix).CurrentPath()
	if filepath.Dir(path) == c.config.Dir && path == c.config.Kubeconfig {
		pair = filepath.Base(pair) // The folder then works under any mount path.
	}
	data, err := kubeconfig.Encode(from.Cluster, &clientcmdapi.AuthInfo{ClientCertificate: pair, ClientKey: pair})
	if err := cmp.Or(err, disk.MkdirAllMasked(filepath.Dir(path), 0o755)); err != nil {
		return err
	}
	if old, _ := os.ReadFile(path); keepOld && len(old) > 0 {
		// A name from the content makes one copy, however often the write is retried.
		backup := fmt.Sprintf("%s%s%08x", path, backupMark, crc32.ChecksumIEEE(old))
		if err := (disk.Writer{}).WriteFile(backup, old, 0o600); err != nil {
			return err
		}
		c.config.Logger.Info("keeping a copy of the old kubeconfig", "file", backup)
	}
	if err := (disk.Writer{}).WriteFile(path, data, 0o600); err != nil {
		return err
	}
	c.config.Logger.Info("wrote the kubeconfig", "file", c.config.Kubeconfig)
	return nil
}

// kubeconfigTarget is the file behind a kubeconfig that is a symlink, which stays.
func (c *kubeconfigController) kubeconfigTarget() string {
	if info, err := os.Lstat(c.config.Kubeconfig); err == nil && info.Mode().Type() == fs.ModeSymlink {
		if target, err := filepath.EvalSymlinks(c.config.Kubeconfig); err == nil {
			return target
		}
	}
	return c.config.Kubeconfig
}

func (c *kubeconfigController) removeLeftovers() {
	if c.config.FollowCAs {
		disk.RemoveLeftovers(c.config.caPath())
	}
	if dir, name := filepath.Split(c.kubeconfigTarget()); c.client != nil {
		disk.RemoveLeftoversIn(dir, func(intended string) bool { return intended == name || strings.HasPrefix(intended, name+backupMark) })
	}
}
