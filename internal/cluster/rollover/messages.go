package rollover

import (
	"cmp"
	"context"
	"crypto/sha256"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// describe is the dry run.
func (r *Rollover) describe(ctx context.Context) error {
	hosts, err := r.hosts(ctx)
	if err != nil {
		return err
	}
	r.Say("The CA is %s. The control-plane hosts are: %s.", r.record.From, strings.Join(hosts, ", "))
	if len(hosts) > 1 && r.NewCert == "" && !r.record.Begun {
		r.Say("Each needs the same --new-ca and --new-key.")
	}
	for i := r.record.Done[r.name]; i < len(steps); i++ {
		r.Say("[%d/%d] %s", i+1, len(steps), r.words(steps[i].what))
	}
	r.Say("On each host, the API server restarts once or twice, and the controller manager and the scheduler up to four times. Each kubelet restarts about three times.")
	pods, err := r.oldPods(ctx, cmp.Or(r.record.TrustedAt, time.Now()))
	if err != nil {
		return err
	}
	fate := "keep the cross-signed certificate in use until they are restarted"
	if r.record.Compromised {
		fate = "lose the API server until they are restarted"
	}
	for _, pod := range pods {
		if r.RestartPods && pod.whyKept == "" {
			r.Say("would evict %s", pod)
		}
	}
	r.list("These pods would "+fate+":", describePods(slices.DeleteFunc(pods, func(p pod) bool { return r.RestartPods && p.whyKept == "" })))

	r.Say("Every copy of admin.conf, and every other client certificate from the CA, would stop working.")
	if r.record.Begun {
		return nil
	}
	return r.gate(ctx, 0, r.nodes(r.Selector, r.isReady))
}

// words names the CAs as the operator does.
func (r *Rollover) words(text string) string {
	if r.record.Back {
		return strings.NewReplacer("new CA", "old CA", "old CA", "new CA").Replace(text)
	}
	return text
}

// listed is the most lines of one list.
const listed = 50

func (r *Rollover) list(heading string, lines []string) {
	if len(lines) > 0 {
		r.Say("%s", heading)
	}
	for _, line := range lines[:min(len(lines), listed)] {
		r.Say("  %s", line)
	}
	if len(lines) > listed {
		r.Say("  and %d more", len(lines)-listed)
	}
}

// sayWhatRemains tells people what they must do after a rollover.
func (r *Rollover) sayWhatRemains(pods []pod, behind []string) {
	r.Say("The cluster's CA is now %s, and the old one is retired.", r.record.To)
	r.list("These pods may still trust the old CA, so restart them:", describePods(pods))
	if slices.ContainsFunc(pods, pod.isDaemon) {
		r.Say("Wait two minutes before you restart kube-proxy. It must first hear that the API server is back.")
	}
	r.list("These nodes are not known to trust the new CA:", behind)
	r.list("These nodes were left out. Each must join again, unless it has a host key:", slices.Sorted(maps.Keys(r.leftOut)))
	if cross, _ := pemfile.Load(r.Path(kubeadm.CrossFile)); len(cross.Certificates) > 0 {
		r.Say("The API server shows them a cross-signed certificate, which ends on %s. When they are gone, run certrotor rollover again on each control-plane host to drop it.",
			cross.Certificates[0].NotAfter.Format(time.DateOnly))
	}
	r.Say("Fetch %s anew wherever it was copied, as to ~/.kube/config. Replace every other kubeconfig too: it has the old CA, or a certificate from it.", r.Path("admin.conf"))
	r.Say("kubeadm join now needs --discovery-token-ca-cert-hash sha256:%x. For a control-plane host, upload the certificates again, and adopt it at once.", sha256.Sum256(r.to.Cert.RawSubjectPublicKeyInfo))
	r.Say("The etcd CA, the front proxy's CA and sa.key are not replaced.")
	if r.record.Compromised {
		r.list("Whoever had the old key could act as an administrator, so also replace or check:", []string{
			"every Secret, and every bootstrap token", "sa.key, and so every service account's token", "etcd's CA, the front proxy's CA, and the keys for encryption at rest",
			"role bindings, webhooks, workloads, and the pins of certrotor hosts", "the hosts themselves, since an administrator can run anything on them",
		})
	}
}
