package kubeadm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	certv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/kube/csrobject"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/kubelet"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
	"github.com/certrotor/certrotor/node"
)

// A Keeper is the agent's work on an adopted host. It has the kubelet take up what
// the node keeps, and on a control-plane host it renews kubeadm's certificates.
type Keeper struct {
	Host
	Node   *node.Node
	Window jitter.Window

	kubelet      latest.Value[kubeletCheck]
	controlPlane latest.Value[controlPlaneCheck]
	changed      latest.Signal
}

// Run works until ctx ends.
func (k *Keeper) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { k.keepKubelet(ctx) })
	if k.IsControlPlane() {
		running.Go(func() { k.keepControlPlane(ctx) })
	}
	running.Wait()
	return nil
}

// Changed returns a channel that is closed when the conditions may next have changed, but for a change of the node.
func (k *Keeper) Changed() <-chan struct{} { return k.changed.Changed() }

// Conditions does no I/O.
func (k *Keeper) Conditions() health.Conditions {
	current := health.Await(health.KubeletCurrent, health.Completion, "Reloading", errors.New("the kubelet has not taken up its certificates and CAs yet"))
	current.Passing = false // A gate must know.
	if check := k.kubelet.Load(); check != nil && check.inputs == k.kubeletInputs() {
		current = health.Check(health.KubeletCurrent, health.Completion, "KubeletFailed", check.err)
	}
	if check := k.controlPlane.Load(); check != nil {
		return append(health.Conditions{current}, check.conditions...)
	}
	return health.Conditions{current}
}

// kubeletInputs are what the node keeps for the kubelet.
type kubeletInputs struct {
	cas             string
	client, serving *tls.Certificate
}

type kubeletCheck struct {
	inputs kubeletInputs
	err    error
}

func (k *Keeper) kubeletInputs() kubeletInputs {
	return kubeletInputs{string(k.Node.CAs()), k.Node.Client().Current(), k.Node.Serving().Current()}
}

const (
	// loadedFile has the digest of what the kubelet reads only at its start, as of its last restart by us.
	loadedFile = KubeletCertDir + "/.kubelet-loaded"
	// reloadTime is how long a kubelet gets to show a new certificate by itself, as it does from 1.36.
	reloadTime = 3 * time.Second
	// restartSpread keeps a new bundle from restarting every kubelet of a cluster at once.
	restartSpread = 15 * time.Second
)

func (k *Keeper) keepKubelet(ctx context.Context) {
	var fault retry.Fault
	var backoff retry.Counter
	// restartedFor keeps a restart that did not help from being repeated.
	var restartedFor kubeletInputs
	for ctx.Err() == nil {
		round, cancel := context.WithCancel(ctx)
		inputs := k.kubeletInputs()
		go func() {
			for range latest.Changes(round, k.Node.StatusChanged, k.Node.Client().Changed, k.Node.Serving().Changed) {
				if k.kubeletInputs() != inputs {
					cancel()
				}
			}
		}()
		wait, err := time.Minute, k.syncKubelet(round, inputs, &restartedFor)
		if round.Err() == nil {
			k.kubelet.Store(&kubeletCheck{inputs, err})
			k.changed.Send()
			if fault.IsNew(err) {
				k.Log.Warn("the kubelet is not up to date", "error", err)
			}
		}
		if err != nil {
			wait = backoff.Fail()
		} else {
			backoff.Reset()
		}
		wallclock.Sleep(round, wait)
		cancel()
	}
}

func (k *Keeper) syncKubelet(ctx context.Context, inputs kubeletInputs, restartedFor *kubeletInputs) error {
	if inputs.client == nil || inputs.serving == nil {
		return errors.New("the kubelet lacks a certificate")
	}
	if err := persist(ctx, 10*time.Second, func(context.Context) error { return k.checkKubeletFiles(inputs) }); err != nil {
		return err
	}
	shows := func(ctx context.Context) error { return checkKubeletShows(ctx, inputs.serving) }
	loaded, _ := os.ReadFile(loadedFile)
	isCurrent := string(loaded) == kubeletDigest()
	if isCurrent {
		if err := persist(ctx, reloadTime, shows); !errors.Is(err, errStale) || *restartedFor == inputs {
			return err
		}
	} else if !wallclock.Sleep(ctx, reloadTime+retry.UpTo(restartSpread)) {
		return ctx.Err()
	}
	k.Log.Info("restarting the kubelet", "newCAs", !isCurrent)
	if err := restartKubelet(context.WithoutCancel(ctx), "try-restart"); err != nil {
		return err
	}
	*restartedFor = inputs
	return persist(ctx, time.Minute, shows)
}

// checkKubeletFiles also keeps a worker's ca.crt, which kubeadm wrote. On a control-plane host that file is the source.
func (k *Keeper) checkKubeletFiles(inputs kubeletInputs) error {
	file, err := kubeconfig.Read(KubeletKubeconfig)
	if err != nil {
		return err
	}
	if pair, _ := file.Pair(); string(file.CA) != inputs.cas || pair == nil || !pair.Leaf.Equal(inputs.client.Leaf) {
		return errors.New(KubeletKubeconfig + " is not up to date")
	}
	followed, err := pemfile.Load(filepath.Join(KubeletCertDir, node.CAFile))
	if err != nil || k.IsControlPlane() || disk.Exists(k.Path(CAKeyFile)) {
		return err
	}
	return k.Write(CAFile, pemfile.EncodeBundle(followed.Certificates), 0o644)
}

// kubeletDigest covers the kubelet's CAs, and the issuer of the client certificate with which it may hold a connection.
func kubeletDigest() string {
	var parts []string
	clientCAs, _ := pemfile.ReadFile(filepath.Join(KubeletCertDir, node.CAFile))
	file, err := kubeconfig.Read(KubeletKubeconfig)
	if err != nil {
		return ""
	}
	for use, bundle := range [][]byte{clientCAs, file.CA} {
		cas, _ := pemfile.ParseBundle(bundle)
		for _, ca := range cas.Certificates {
			parts = append(parts, fmt.Sprintf("%d %x", use, ca.Raw))
		}
	}
	if pair, _ := file.Pair(); pair != nil {
		parts = append(parts, fmt.Sprintf("issuer %x %x", pair.Leaf.RawIssuer, pair.Leaf.AuthorityKeyId))
	}
	slices.Sort(parts) // A rollover swaps the CAs, and that needs no restart.
	return fmt.Sprintf("%x", sha256.Sum256([]byte(strings.Join(parts, "\n"))))
}

func restartKubelet(ctx context.Context, verb string) error {
	digest := kubeletDigest()
	if _, err := run(ctx, "systemctl", verb, "kubelet.service"); err != nil {
		return err
	}
	return writeFile(loadedFile, []byte(digest), 0o600)
}

// checkKubeletShows sends no server name, like the API server.
func checkKubeletShows(ctx context.Context, pair *tls.Certificate) error {
	served, err := chain.Served(ctx, kubelet.Using(KubeletCertDir).Endpoint())
	if err != nil {
		return fmt.Errorf("the kubelet does not answer: %w", err)
	} else if !served[0].Equal(pair.Leaf) {
		return fmt.Errorf("the kubelet: %w", errStale)
	}
	return nil
}

type controlPlaneCheck struct {
	leaves     []Leaf
	cas        map[string]*x509.Certificate
	conditions health.Conditions
}

// checked returns the control plane's leaves that could be read at the last look.
func (k *Keeper) checked() []Leaf {
	return slices.DeleteFunc(slices.Clone(cmp.Or(k.controlPlane.Load(), new(controlPlaneCheck)).leaves), func(l Leaf) bool { return l.Cert == nil })
}

func (k *Keeper) due(l Leaf) time.Time { return k.Window.Due(l.Cert, time.Time{}) }

// FirstDue stands for the control plane's certificates in the node's report. It is nil on a worker.
func (k *Keeper) FirstDue() *fleet.Certificate {
	leaves := k.checked()
	if len(leaves) == 0 {
		return nil
	}
	first := slices.MinFunc(leaves, func(a, b Leaf) int { return k.due(a).Compare(k.due(b)) })
	soonest := slices.MinFunc(leaves, func(a, b Leaf) int { return a.Cert.NotAfter.Compare(b.Cert.NotAfter) })
	return &fleet.Certificate{Name: "control-plane", NotAfter: soonest.Cert.NotAfter, RotateAt: k.due(first).UTC().Truncate(time.Second)}
}

// Expiries has the end of each of the control plane's certificates and CAs, by its file.
func (k *Keeper) Expiries() map[string]time.Time {
	all := map[string]time.Time{}
	for _, l := range k.checked() {
		all[l.File] = l.Cert.NotAfter
	}
	for file, ca := range cmp.Or(k.controlPlane.Load(), new(controlPlaneCheck)).cas {
		all[file] = ca.NotAfter
	}
	return all
}

func (k *Keeper) keepControlPlane(ctx context.Context) {
	var fault retry.Fault
	// A failed renewal has restarted pods twice, so it is not soon repeated.
	backoff := retry.Counter{Backoff: jitter.Backoff{Min: time.Minute, Max: time.Hour}}
	var retryAt time.Time
	for range filewatch.Wakeups(ctx, 30*time.Second, k.Path("pki/apiserver.crt"), k.Path("admin.conf")) {
		k.judgeControlPlane(fault.Err())
		if disk.IsLocked(k.Path(lockFile)) {
			continue
		}
		unlock, err := k.Lock(ctx)
		if err == nil {
			if err = k.KeepCross(); time.Now().Before(retryAt) {
				err = fault.Err()
			} else if renewErr := k.renewDue(ctx); renewErr != nil {
				err, retryAt = renewErr, time.Now().Add(backoff.Fail())
			} else {
				backoff.Reset()
			}
			unlock()
		}
		if fault.IsNew(err) && ctx.Err() == nil {
			k.Log.Error("cannot keep the control plane's certificates; will try again", "error", err)
		}
		k.judgeControlPlane(err)
	}
}

// renewDue takes along each leaf whose window has begun, so that a pod restarts once for all.
func (k *Keeper) renewDue(ctx context.Context) error {
	now := time.Now()
	isDue := func(l Leaf) bool { return l.Renewable && l.Cert != nil && (!l.isValid(now) || !now.Before(k.due(l))) }
	anyDue := slices.ContainsFunc(k.Leaves(), isDue)
	renewed, err := k.Renew(ctx, func(l Leaf) bool {
		if !anyDue || l.Cert == nil {
			return false
		}
		start, _ := k.Window.Bounds(l.Cert)
		return isDue(l) || now.After(start)
	})
	if err == nil && len(renewed) > 0 {
		k.Log.Info("renewed the control plane's certificates", "count", len(renewed))
	}
	return err
}

func (k *Keeper) judgeControlPlane(failure error) {
	check, now, blocks := controlPlaneCheck{leaves: k.Leaves(), cas: k.CAs()}, time.Now(), health.Attention
	for _, l := range check.leaves {
		switch {
		case l.Err != nil:
			failure, blocks = errors.Join(failure, l.Err), health.Completion
		case !l.isValid(now):
			failure, blocks = errors.Join(failure, fmt.Errorf("%s is not valid", l.File)), health.Completion
		case !l.Renewable && !now.Before(k.due(l)):
			failure = errors.Join(failure, fmt.Errorf("%s ends at %s, and its CA is external, so renew it there", l.File, l.Cert.NotAfter.Format(time.RFC3339)))
		}
	}
	var ending error
	cas := check.cas
	for _, file := range slices.Sorted(maps.Keys(cas)) {
		if chain.NearsItsEnd(cas[file]) {
			ending = errors.Join(ending, fmt.Errorf("the CA in %s ends at %s", file, cas[file].NotAfter.Format(time.RFC3339)))
		}
	}
	check.conditions = health.Conditions{
		health.Check(health.ControlPlaneCurrent, blocks, "NotRenewed", failure), health.Check(health.IssuerValid, health.Attention, "CAExpiring", ending),
	}
	if old := k.controlPlane.Load(); old == nil || !slices.Equal(old.conditions, check.conditions) || !maps.EqualFunc(old.cas, cas, (*x509.Certificate).Equal) ||
		!slices.EqualFunc(old.leaves, check.leaves, func(a, b Leaf) bool { return a.Cert.Equal(b.Cert) }) {
		k.controlPlane.Store(&check)
		k.changed.Send()
	}
}

// LocalSigner returns a client that answers a CSR for the kubelet's client certificate with the host's
// own CA, or nil if the host has no CA key. A kubelet starts no API server without that certificate.
func (h Host) LocalSigner() csr.Client {
	if !h.IsControlPlane() || !disk.Exists(h.Path(CAKeyFile)) {
		return nil
	}
	return localSigner{host: h}
}

// A localSigner answers in Create, so nothing else of the Client is called.
type localSigner struct {
	csr.Client
	host Host
}

func (s localSigner) Create(_ context.Context, object *certv1.CertificateSigningRequest, _ metav1.CreateOptions) (*certv1.CertificateSigningRequest, error) {
	request, requestErr := csrobject.Parse(object.Spec.Request)
	ca, err := s.host.CA()
	if err := cmp.Or(requestErr, err); err != nil {
		return nil, err
	}
	// It soon gives way to one that the cluster has approved.
	cert, err := ca.SignClient(request.Subject, request.PublicKey, 24*time.Hour)
	if err != nil {
		return nil, err
	}
	s.host.Log.Info("signed the kubelet's client certificate with this host's CA")
	object.Status = certv1.CertificateSigningRequestStatus{
		Conditions: []certv1.CertificateSigningRequestCondition{{Type: certv1.CertificateApproved, Status: corev1.ConditionTrue}}, Certificate: pemfile.EncodeCertificates(cert.Raw),
	}
	return object, nil
}

// UntilReset runs the agent of an adopted host, and stops it for good when kubeadm reset empties the kubelet's folder.
func UntilReset(ctx context.Context, log *slog.Logger, run func(context.Context) error) error {
	if !IsAdopted() {
		return errors.New("this host is not adopted; run certrotor adopt")
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		for range filewatch.Wakeups(ctx, time.Second, adoptedFile) {
			if !IsAdopted() {
				stop()
			}
		}
	}()
	if err := run(ctx); IsAdopted() {
		return err
	}
	log.Info("stopping, since this host is no longer adopted")
	return finishReset()
}

// finishReset deletes what the agent may have written again in the moment before it noticed a reset.
func finishReset() error {
	for range 10 { // The reset may still be at it.
		if time.Sleep(200 * time.Millisecond); !disk.Exists(KubeletDir + "/config.yaml") {
			data, _ := os.ReadFile(KubeletKubeconfig)
			if bytes.Contains(data, []byte(KubeletCertDir)) {
				_ = os.Remove(KubeletKubeconfig)
			}
			entries, _ := os.ReadDir(KubeletCertDir)
			var err error
			for _, entry := range entries {
				err = errors.Join(err, disk.Writer{}.Remove(filepath.Join(KubeletCertDir, entry.Name())))
			}
			return err
		}
	}
	return nil
}
