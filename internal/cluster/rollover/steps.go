package rollover

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
)

const (
	// signerFile has the CA that signs CSRs while ca.crt has two, with which kube-controller-manager would exit.
	signerFile                    = kubeadm.StateDir + "/signer.pem"
	signerCertFlag, signerKeyFlag = "cluster-signing-cert-file", "cluster-signing-key-file"
	kubeletCAFlag                 = "kubelet-certificate-authority"
)

// trust writes ca.crt, and the copies that the control plane's kubeconfigs have. kubeadm signs with the first CA.
func (r *Rollover) trust(cas ...*x509.Certificate) error {
	if err := r.Write(kubeadm.CAFile, pemfile.EncodeBundle(cas), 0o644); err != nil {
		return err
	}
	return r.EmbedCAs()
}

// trustBoth leaves the CA that signs as it is, which on the way back may be either.
func (r *Rollover) trustBoth(ctx context.Context) error {
	first, second := r.from, r.to
	if key, _ := pemfile.Load(r.Path(kubeadm.CAKeyFile)); len(key.Keys) == 1 && pemfile.SameKey(key.Keys[0].Public(), r.to.Key.Public()) {
		first, second = second, first
	}
	controllers, err := r.ReadPod(kubeadm.ControllerManager)
	if err == nil && controllers.Flag(signerCertFlag) != r.Path(signerFile) {
		err = r.writeCA(signerFile, first)
	}
	if err == nil {
		err = r.SetFlags(kubeadm.ControllerManager, map[string]string{signerCertFlag: r.Path(signerFile), signerKeyFlag: r.Path(signerFile)})
	}
	if err == nil {
		err = r.trust(first.Cert, second.Cert)
	}
	if err == nil {
		err = r.Restart(ctx, kubeadm.ControllerManager)
	}
	if err != nil {
		return err
	}
	return r.publish(ctx)
}

// publish puts ca.crt into cluster-info, from which kubeadm join learns the CAs.
func (r *Rollover) publish(ctx context.Context) error {
	bundle, err := pemfile.ReadFile(r.Path(kubeadm.CAFile))
	if err != nil {
		return err
	}
	return r.editConfigMap(ctx, metav1.NamespacePublic, "cluster-info", "kubeconfig", func(text string) (string, error) { return kubeadm.WithCAs(text, bundle) })
}

// editConfigMap passes over one that is not there.
func (r *Rollover) editConfigMap(ctx context.Context, namespace, name, key string, edit func(string) (string, error)) error {
	return persist(ctx, func(ctx context.Context) error {
		api := kube.ConfigMaps().On(r.conn, namespace)
		object, err := api.Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && object.Data[key] == "" {
			return nil
		} else if err != nil {
			return err
		}
		if object.Data[key], err = edit(object.Data[key]); err != nil {
			return fmt.Errorf("the ConfigMap %s/%s: %w", namespace, name, err)
		}
		_, err = api.Update(ctx, object, metav1.UpdateOptions{})
		return err
	})
}

func (r *Rollover) awaitTrust(ctx context.Context) error {
	if err := r.gate(ctx, r.Timeout, r.bundles(r.to, true), r.apiServer(r.to, true)); err != nil {
		return err
	}
	if err := r.update(ctx, func(rec *record) error { rec.TrustedAt = cmp.Or(rec.TrustedAt, time.Now()); return nil }); err != nil {
		return err
	}
	return r.gate(ctx, r.Timeout, r.nodes(r.Selector, r.trusts, r.kubeletTakes(r.to, true)))
}

// restartOldPods leaves DaemonSets to the end if it can. They carry the network, which the approver needs in the steps between.
func (r *Rollover) restartOldPods(ctx context.Context) error {
	pods, err := r.evictOldPods(ctx, r.record.Compromised)
	if r.record.Compromised {
		r.list("These pods will lose the API server until they are restarted:", describePods(pods))
	} else {
		r.list("These pods will rely on a cross-signed certificate:", describePods(pods))
	}
	return err
}

func (r *Rollover) renewControlPlane(ctx context.Context) error {
	if !r.record.Back && !r.record.Compromised {
		if err := r.crossSign(ctx); err != nil {
			return err
		}
	}
	// The old key stays in its kept file.
	key, err := pemfile.EncodeKey(r.to.Key)
	if err == nil {
		err = r.trust(r.to.Cert, r.from.Cert)
	}
	if err == nil {
		err = r.Write(kubeadm.CAKeyFile, key, 0o600)
	}
	if err == nil {
		_, err = r.Renew(ctx, func(l kubeadm.Leaf) bool { return l.IsClusters() && (l.Cert == nil || !r.to.Signed(l.Cert)) })
	}
	return err
}

func (r *Rollover) crossSign(ctx context.Context) error {
	cross, err := r.from.CrossSign(r.to.Cert)
	if err != nil {
		return err
	}
	own := pemfile.EncodeCertificates(cross.Raw)
	if !r.hasCrossOf(r.to.Cert) {
		if err := r.Write(kubeadm.CrossFile, own, 0o644); err != nil {
			return err
		}
	}
	return r.update(ctx, func(rec *record) error { rec.Cross = cmp.Or(rec.Cross, string(own)); return nil })
}

func (r *Rollover) hasCrossOf(ca *x509.Certificate) bool {
	cross, _ := pemfile.Load(r.Path(kubeadm.CrossFile))
	return len(cross.Certificates) > 0 && fleet.KeyID(cross.Certificates[0]) == fleet.KeyID(ca)
}

func (r *Rollover) dropCross(ctx context.Context) error {
	if !r.hasCross() {
		return nil
	}
	if err := r.update(ctx, func(rec *record) error { rec.Cross = ""; return nil }); err != nil {
		return err
	}
	if err := r.DropCross(); err != nil {
		return err
	}
	return r.Await(ctx, kubeadm.APIServer)
}

// switchSigner needs no restart, since kube-controller-manager reads that file again.
func (r *Rollover) switchSigner(context.Context) error { return r.writeCA(signerFile, r.to) }

func (r *Rollover) renewNodes(ctx context.Context) error {
	if err := r.gate(ctx, r.Timeout, r.signer); err != nil {
		return err
	}
	if err := r.inTurn(ctx, r.askNodesToRenew); err != nil {
		return err
	}
	return r.gate(ctx, r.Timeout, r.nodes(r.Selector, r.trusts, r.isIssued, r.apiServerReaches))
}

// inTurn keeps the hosts from doing the same work at once.
func (r *Rollover) inTurn(ctx context.Context, work func(context.Context) error) error {
	release, err := r.TakeTurn(ctx)
	if err != nil {
		return err
	}
	defer release()
	return work(ctx)
}

// askNodesToRenew leaves a node that does not renew to the gate, unless that has kept others from being asked.
func (r *Rollover) askNodesToRenew(ctx context.Context) error {
	view, stop, err := r.followNodes(ctx, r.Selector)
	if err != nil {
		return err
	}
	defer stop()
	nodes, listErr := view.Nodes()
	plan, err := fleet.NewPlan(nodes, fleet.CAs{r.to.Cert}, time.Now())
	if err := cmp.Or(listErr, err); err != nil {
		return err
	}
	left, err := view.Renew(ctx, plan, fleet.RolloutLimits{Rate: 10, Timeout: min(r.Timeout, 2*time.Minute)}, func(result fleet.Result) {
		if result.Outcome != fleet.Renewed {
			r.Say("  %s: %s: %s", result.Node, result.Outcome, result.Why)
		}
	})
	if len(left) > 0 {
		return errors.Join(ErrShut, err)
	}
	return nil
}

func (r *Rollover) retire(ctx context.Context) error {
	if err := r.update(ctx, func(rec *record) error { rec.Retiring = true; return nil }); err != nil {
		return err
	}
	api, err := r.ReadPod(kubeadm.APIServer)
	if err == nil {
		err = r.trust(r.to.Cert)
	}
	if err == nil {
		err = r.SetFlags(kubeadm.ControllerManager, map[string]string{signerCertFlag: r.Path(kubeadm.CAFile), signerKeyFlag: r.Path(kubeadm.CAKeyFile)})
	}
	if err == nil {
		err = r.Restart(ctx, kubeadm.ControllerManager, kubeadm.Scheduler)
	}
	if err == nil && api.Flag(kubeletCAFlag) != "" { // It reads those CAs once.
		err = r.inTurn(ctx, func(ctx context.Context) error { return r.Restart(ctx, kubeadm.APIServer) })
	}
	if err != nil {
		return err
	}
	return cmp.Or(disk.Writer{}.Remove(r.Path(signerFile)), r.publish(ctx))
}

func (r *Rollover) awaitRetirement(ctx context.Context) error {
	if err := r.gate(ctx, r.Timeout, r.bundles(r.from, false), r.apiServer(r.from, false), r.signer); err != nil {
		return err
	}
	// API servers only add to this list, and aggregated API servers take their client CAs from it.
	if err := r.editConfigMap(ctx, metav1.NamespaceSystem, "extension-apiserver-authentication", "client-ca-file", func(text string) (string, error) {
		cas, err := pemfile.ParseBundle([]byte(text))
		return string(pemfile.EncodeBundle(slices.DeleteFunc(cas.Certificates, func(ca *x509.Certificate) bool { return fleet.KeyID(ca) == r.record.From }))), err
	}); err != nil {
		return err
	}
	// A pod that has started since the first step still trusts the stolen key.
	if err := r.update(ctx, func(rec *record) error {
		if rec.Compromised && !rec.Dropped {
			rec.TrustedAt, rec.Dropped = time.Now(), true
		}
		return nil
	}); err != nil {
		return err
	}
	return r.gate(ctx, r.Timeout, r.kubeconfigs, r.nodes(r.Selector, r.trusts, r.hasDropped, r.kubeletTakes(r.from, false), r.apiServerReaches))
}
