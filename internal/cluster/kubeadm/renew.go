package kubeadm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kubeconfig"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/jitter"
)

// backupFile has the files from before a renewal, for as long as that is unfinished.
const backupFile = StateDir + "/renewal.json"

// A backup has the content of each file below Dir, and hadExpired if those are not worth putting back.
type backup map[string][]byte

const hadExpired = "expired"

func (h Host) readBackup() backup {
	old := backup{}
	data, _ := os.ReadFile(h.Path(backupFile))
	_ = json.Unmarshal(data, &old)
	return old
}

func (h Host) restore(old backup, files ...string) (err error) {
	for _, file := range files {
		mode := os.FileMode(0o600)
		if strings.HasSuffix(file, ".crt") {
			mode = 0o644
		}
		if data, found := old[file]; found {
			err = errors.Join(err, h.Write(file, data, mode))
		}
	}
	return err
}

// Renew has kubeadm renew the leaves that pick picks, and those of a renewal that was cut short. It restarts the
// pods that need it, and returns the renewed ones once all work. After a failure the old files are
// back, unless they had expired. The caller must hold [Host.Lock].
func (h Host) Renew(ctx context.Context, pick func(Leaf) bool) (renewed []Leaf, err error) {
	old := h.readBackup()
	for _, l := range h.Leaves() {
		if l.Err != nil { // kubeadm writes in place, so a kill can tear a file.
			_ = h.restore(old, l.files()...)
		}
	}
	leaves := slices.DeleteFunc(h.Leaves(), func(l Leaf) bool { return !l.Renewable || !pick(l) && old[l.File] == nil })
	if len(leaves) == 0 {
		return nil, nil
	}
	// A host that has expired, or was cut short, may have no API to ask until it is renewed.
	expired := old[hadExpired] != nil || slices.ContainsFunc(leaves, func(l Leaf) bool { return !l.isValid(time.Now()) })
	if expired {
		old[hadExpired] = []byte("true")
	}
	if len(old) == 0 || h.isServing(ctx) {
		release, err := h.TakeTurn(ctx)
		if err != nil {
			return nil, err
		}
		defer release()
	}
	var files []string
	for _, l := range leaves {
		files = append(files, l.files()...)
	}
	for _, file := range files {
		if old[file] == nil {
			old[file], _ = os.ReadFile(h.Path(file))
		}
	}
	data, _ := json.Marshal(old)
	if err := h.Write(backupFile, data, 0o600); err != nil {
		return nil, err
	}
	err = h.renewFiles(ctx, leaves, expired)
	restarted := err == nil
	if restarted {
		err = h.reload(ctx, files, expired)
	}
	switch {
	case err != nil && (expired || errors.Is(ctx.Err(), context.Canceled)):
		return nil, err // The next renewal carries on.
	case err != nil:
		if undoErr := h.restore(old, files...); undoErr != nil {
			return nil, fmt.Errorf("%w; the old files are in %s, and cannot be put back: %w", err, h.Path(backupFile), undoErr)
		}
		if err = fmt.Errorf("%w; the old files are back", err); restarted {
			err = errors.Join(err, h.reload(context.WithoutCancel(ctx), files, false))
		}
	}
	renewed = slices.DeleteFunc(h.Leaves(), func(l Leaf) bool { return !slices.Contains(files, l.File) })
	return renewed, errors.Join(err, disk.Writer{}.Remove(h.Path(backupFile)))
}

func (h Host) isServing(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	conn, err := kube.Open(h.Admin)
	if err != nil {
		return false
	}
	defer conn.CloseIdle()
	return conn.Get(ctx, "readyz") == nil
}

func (h Host) renewFiles(ctx context.Context, leaves []Leaf, offline bool) error {
	for _, l := range leaves {
		args := []string{"certs", "renew", l.Name, "--cert-dir", h.Path("pki")}
		if offline || h.checkKubeconfig(ctx, "admin.conf") != nil {
			args = append(args, "--kubeconfig", os.DevNull) // It then takes its defaults, and does not wait for the cluster's settings.
		}
		h.Log.Info("renewing", "certificate", l.Name)
		_, err := run(ctx, h.Kubeadm, args...)
		if err := cmp.Or(err, h.KeepCross(), h.EmbedCAs()); err != nil {
			return err
		}
	}
	for _, now := range h.Leaves() {
		if i := slices.IndexFunc(leaves, func(l Leaf) bool { return l.Name == now.Name }); i >= 0 && (!now.isValid(time.Now()) || now.Cert.Equal(leaves[i].Cert)) {
			return errors.Join(fmt.Errorf("kubeadm has left %s without a new valid certificate", now.File), now.Err)
		}
	}
	return nil
}

// reload restarts the pods that do not take up these files by themselves, and checks all that use them.
func (h Host) reload(ctx context.Context, files []string, expired bool) error {
	changed := func(file string) bool { return slices.Contains(files, file) }
	for _, c := range []Component{Etcd, APIServer, ControllerManager, Scheduler} {
		p, err := h.ReadPod(c)
		if errors.Is(err, os.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		var served []string
		for _, file := range files {
			if p.servedAt()[file] != "" {
				served = append(served, file)
			}
		}
		switch {
		case slices.ContainsFunc(c.readOnce(), changed):
			err = h.startRestart(c)
		case len(served) == 0:
			continue
		case errors.Is(persist(ctx, 10*time.Second, func(ctx context.Context) error { return h.checkServed(ctx, p) }), errStale):
			if c == Etcd && !expired {
				err = h.checkQuorum(ctx)
			}
			if err == nil {
				err = h.startRestart(c, served...)
			}
		}
		if err == nil && c == Etcd {
			// The API server may need its own restart before it can tell of the pod.
			err = h.awaitPod(ctx, c, func(ctx context.Context) error { return h.checkServed(ctx, p) })
		} else if err == nil {
			err = h.Await(ctx, c)
		}
		if err != nil {
			return err
		}
	}
	return persist(ctx, time.Minute, h.CheckKubeconfigs)
}

// checkQuorum refuses to restart etcd while another control-plane host may be down.
func (h Host) checkQuorum(ctx context.Context) error {
	conn, err := kube.Open(h.Admin)
	if err != nil {
		return err
	}
	defer conn.CloseIdle()
	nodes, err := ControlPlaneNodes(ctx, conn)
	for _, node := range nodes {
		if len(nodes) > 1 && !kube.IsReady(node) {
			return fmt.Errorf("etcd needs a restart, which could cost its quorum while %s is not ready", node.Name)
		}
	}
	return err
}

// ControlPlaneNodes lists the Nodes that kubeadm has labelled so.
func ControlPlaneNodes(ctx context.Context, conn *kube.Conn) (nodes []*corev1.Node, err error) {
	stream := kube.Nodes().On(conn, "").Stream("")
	stream.LabelSelector = "node-role.kubernetes.io/control-plane"
	err = stream.Each(ctx, func(node *corev1.Node) { nodes = append(nodes, node) })
	return nodes, err
}

// CheckKubeconfigs makes a request with each of the control plane's kubeconfigs, on a new connection.
func (h Host) CheckKubeconfigs(ctx context.Context) (err error) {
	for _, l := range h.Leaves() {
		if l.IsKubeconfig() {
			err = errors.Join(err, h.checkKubeconfig(ctx, l.File))
		}
	}
	return err
}

func (h Host) checkKubeconfig(ctx context.Context, file string) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	config, err := kubeconfig.Find(h.Path(file), "")
	if err != nil {
		return err
	}
	conn, err := kube.Connect(config)
	if err == nil {
		defer conn.CloseIdle()
		err = conn.Get(ctx, "api") // Every user may read this, but for the anonymous one.
	}
	if err != nil {
		return fmt.Errorf("%s does not work: %w", file, err)
	}
	return nil
}

const (
	turnLease = "certrotor-control-plane"
	// turnLasts outlasts a restart of the API server, during which the Lease cannot be renewed.
	turnLasts = 5 * time.Minute
)

// TakeTurn waits until no other control-plane host is restarting anything, and keeps the others waiting until release.
func (h Host) TakeTurn(ctx context.Context) (release func(), err error) {
	name, nameErr := h.NodeName()
	conn, err := kube.Open(h.Admin)
	if err := cmp.Or(nameErr, err); err != nil {
		return nil, err
	}
	leases := kube.Leases().On(conn, metav1.NamespaceSystem)
	errTaken := errors.New("has its turn")
	setHolder := func(ctx context.Context, holder string) error {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		lease, err := leases.Get(ctx, turnLease, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			lease, err = leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: turnLease}}, metav1.CreateOptions{})
		}
		if err != nil {
			return err
		}
		if other := *cmp.Or(lease.Spec.HolderIdentity, new("")); other != "" && other != name && lease.Spec.RenewTime != nil && time.Since(lease.Spec.RenewTime.Time).Abs() < turnLasts {
			return fmt.Errorf("%s %w", other, errTaken)
		}
		lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: &holder, RenewTime: new(metav1.NowMicro()), LeaseDurationSeconds: new(int32(turnLasts.Seconds()))}
		_, err = leases.Update(ctx, lease, metav1.UpdateOptions{})
		return err
	}
	answered := time.Now()
	if err := (retry.Loop{
		Backoff: jitter.Backoff{Min: time.Second, Max: 3 * time.Second}, Log: func(err error) { h.Log.Info("waiting for this host's turn", "why", err) },
		If: func(err error) bool {
			if errors.Is(err, errTaken) {
				answered = time.Now()
			}
			return time.Since(answered) < 2*time.Minute
		},
	}).Do(ctx, func() error { return setHolder(ctx, name) }); err != nil {
		return nil, fmt.Errorf("cannot take this host's turn: %w", err)
	}
	holding, stop := context.WithCancel(context.WithoutCancel(ctx))
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for wallclock.Sleep(holding, turnLasts/10) {
			_ = setHolder(holding, name)
		}
	})
	return func() {
		stop()
		renewing.Wait()
		_ = persist(context.WithoutCancel(ctx), 3*time.Second, func(ctx context.Context) error { return setHolder(ctx, "") }) // Else it lapses.
		conn.CloseIdle()
	}, nil
}
