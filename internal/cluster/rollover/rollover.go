// Package rollover replaces the CA of a kubeadm cluster. It runs on each control-plane host, and the
// runs keep step through a ConfigMap. Every step can be repeated, so a run that is killed carries on.
package rollover

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// A Rollover is one run on one host.
type Rollover struct {
	kubeadm.Host
	// NewCert and NewKey are files. Without them, the only control-plane host makes a CA.
	NewCert, NewKey                        string
	RestartPods, Compromised, DryRun, Back bool
	// Selector picks the Nodes that the gates wait for, and Timeout limits each gate.
	Selector string
	Timeout  time.Duration
	// Say tells of the progress.
	Say func(format string, values ...any)

	name         string
	conn         *kube.Conn
	record       record
	leftOutNodes []string
	// from has no key once it is retired.
	from, to authority.CA
}

// ErrShut is the cause of a run that stops at a gate. The cluster works, and the same command carries on.
var ErrShut = errors.New("the gate is shut")

type step struct {
	what string
	run  func(*Rollover, context.Context) error
}

// steps are counted in the record, so their order is part of its format. No host begins one before all have finished the last.
var steps = []step{
	{"Trust both CAs on this host", (*Rollover).trustBoth},
	{"Wait until every node and namespace trusts the new CA", (*Rollover).awaitTrust},
	{"Find the pods that are older than the new bundle", (*Rollover).restartOldPods},
	{"Give the control plane certificates from the new CA", (*Rollover).renewControlPlane},
	{"Sign with the new CA", (*Rollover).switchSigner},
	{"Renew every node's certificates", (*Rollover).renewNodes},
	{"Retire the old CA on this host", (*Rollover).retire},
	{"Wait until nothing accepts the old CA", (*Rollover).awaitRetirement},
}

// finished is the count of a host that has also said its last words.
func finished() int { return len(steps) + 1 }

// Run holds the host's lock. A dry run writes nothing.
func (r *Rollover) Run(ctx context.Context) (err error) {
	if !r.IsControlPlane() {
		return errors.New("this host has no control plane")
	}
	if !r.DryRun {
		unlock, err := r.Lock(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		// A renewal that was cut short may have left the API server unable to start.
		if _, err := r.Renew(ctx, func(kubeadm.Leaf) bool { return false }); err != nil {
			return err
		}
	}
	if r.name, err = r.NodeName(); err != nil {
		return err
	}
	if r.conn, err = kube.Open(r.Admin); err != nil {
		return err
	}
	defer r.conn.CloseIdle()
	if err := r.checkSelector(ctx); err != nil {
		return err
	}
	if err := r.choose(ctx); err != nil || r.to.Cert == nil {
		return err
	}
	if r.DryRun {
		return r.describe(ctx)
	}
	for {
		if err := r.carryOn(ctx); !errors.Is(err, errTurned) {
			return err
		}
		r.Say("Another host has turned the rollover back.")
		if err := r.loadCAs(); err != nil {
			return err
		}
	}
}

// checkSelector keeps a mistyped selector from opening every gate.
func (r *Rollover) checkSelector(ctx context.Context) error {
	hosts, hostsErr := r.hosts(ctx)
	leftOut, err := r.leftOut(ctx)
	if err := cmp.Or(hostsErr, err); err != nil {
		return err
	}
	if i := slices.IndexFunc(hosts, func(host string) bool { return leftOut[host] }); i >= 0 {
		return fmt.Errorf("the selector leaves out %s, and must pick every control-plane Node; delete the Node of a host that is gone for good", hosts[i])
	}
	r.leftOutNodes = slices.Sorted(maps.Keys(leftOut))
	r.list("These nodes are left out, and lose the cluster unless they have a host key:", r.leftOutNodes)
	return nil
}

func (r *Rollover) carryOn(ctx context.Context) error {
	switch {
	case r.record.Done[r.name] == finished():
		r.Say("This run replaces no CA. It only checks whether the cross-signed certificate of the last rollover can go.")
	case r.record.Back:
		r.Say("Going back from the CA %s to %s.", r.record.From, r.record.To)
	default:
		r.Say("From the CA %s to %s.", r.record.From, r.record.To)
	}
	for done := r.record.Done[r.name]; ; done++ {
		if err := r.update(ctx, func(rec *record) error { rec.Done[r.name] = done; return nil }); err != nil {
			return err
		}
		if done >= len(steps) {
			if err := r.finish(ctx); err != nil {
				return err
			}
			return r.update(ctx, func(rec *record) error { rec.Done[r.name] = finished(); return nil })
		}
		if err := r.awaitHosts(ctx, done); err != nil {
			return err
		}
		r.Say("[%d/%d] %s", done+1, len(steps), r.words(steps[done].what))
		if err := steps[done].run(r, ctx); err != nil {
			return err
		}
	}
}

// words names the CAs as the operator does.
func (r *Rollover) words(text string) string {
	if r.record.Back {
		return strings.NewReplacer("new CA", "old CA", "old CA", "new CA").Replace(text)
	}
	return text
}

// choose picks the rollover to work on: the one under way, or a new one. It leaves r.to empty if there is nothing to do.
func (r *Rollover) choose(ctx context.Context) (err error) {
	if r.record, err = r.read(ctx); err != nil {
		return err
	}
	var given authority.CA
	if r.NewCert != "" {
		if given, err = loadNew(r.NewCert, r.NewKey); err != nil {
			return err
		}
	}
	done, joined := r.record.Done[r.name]
	if !joined && r.record.Retiring && r.hasOnly(r.record.To) { // This host came later.
		done, joined, r.record.Done[r.name] = finished(), true, finished()
	}
	// Once it is over, the cross-signed certificate may still have to go.
	isOver := joined && done == finished()
	hasRest := isOver && r.hasCross() && (!r.Compromised || given.Cert != nil && idOf(given) == r.record.To)
	switch {
	case r.Back:
		return r.turnBack(ctx)
	case r.record.To == "" || isOver && !hasRest:
		return r.begin(ctx, given)
	case r.record.Back && r.Compromised:
		return errors.New("the last rollover is on its way back to the old CA; let certrotor rollover --back finish, and then run this again")
	case isOver && given.Cert != nil && idOf(given) != r.record.To:
		return errors.New("old pods or nodes may still rely on the last rollover's cross-signed certificate; certrotor rollover with no flags names them, or drops it")
	case given.Cert != nil && idOf(given) != r.record.To:
		return fmt.Errorf("the rollover to the CA %s is not finished, and %s is the CA %s; finish it with that CA's files, or use --back", r.record.To, r.NewCert, idOf(given))
	case !joined && given.Cert == nil && !r.record.Back:
		return fmt.Errorf("another host has begun a rollover to the CA %s; give this one the same --new-ca and --new-key", r.record.To)
	case !joined && !r.record.Back:
		return r.begin(ctx, given)
	}
	if err := r.loadCAs(); err != nil {
		return err
	}
	return r.update(ctx, func(rec *record) error { rec.Compromised = rec.Compromised || r.Compromised; return nil })
}

func (r *Rollover) begin(ctx context.Context, given authority.CA) (err error) {
	if r.from, err = r.CA(); errors.Is(err, os.ErrNotExist) {
		return errors.New("this host has no " + r.Path(kubeadm.CAKeyFile) + ", so its CA is external; follow the procedure by hand")
	} else if err != nil {
		return err
	}
	if given.Cert != nil && r.hasOnly(idOf(given)) {
		r.Say("The cluster has this CA already.")
		return nil
	}
	hosts, err := r.hosts(ctx)
	if err := cmp.Or(err, r.checkHost(given)); err != nil {
		return err
	}
	if given.Cert == nil && len(hosts) > 1 && !r.DryRun {
		return fmt.Errorf("the cluster has %d control-plane hosts; run this on each, with the same --new-ca and --new-key", len(hosts))
	}
	if r.to = given; given.Cert == nil {
		if r.to, err = makeLike(r.from); err != nil {
			return err
		}
	}
	if err := checkCross(r.from, r.to); err != nil && !r.Compromised {
		return fmt.Errorf("the old CA cannot vouch for a new one, so old pods would lose the API server: %w; --compromised does without that", err)
	}
	last, next := r.record, record{From: idOf(r.from), To: idOf(r.to), Compromised: r.Compromised, Done: map[string]int{r.name: 0}}

	if r.DryRun {
		r.record = next
		return nil
	}
	if err := r.gate(ctx, min(r.Timeout, 30*time.Second), r.nodes(r.Selector, r.isReady)); err != nil {
		return fmt.Errorf("%w, and nothing is changed; adopt or mend those nodes, or leave them out with --selector", err)
	}
	if err := cmp.Or(r.keep(r.from), r.keep(r.to)); err != nil {
		return err
	}
	return r.change(ctx, func(rec *record) error {
		behind := slices.IndexFunc(hosts, func(host string) bool { done, joined := rec.Done[host]; return joined && done < len(steps) })
		switch {
		case rec.To == next.To && rec.From == next.From && !rec.Retiring:
			rec.Done[r.name], rec.Compromised = 0, rec.Compromised || r.Compromised
		case behind >= 0 && rec.To == last.To:
			return fmt.Errorf("%s has not finished the rollover to the CA %s; run certrotor rollover there", hosts[behind], rec.To)
		case behind >= 0:
			return fmt.Errorf("%s was given the CA %s, and this host %s; give each the same files", hosts[behind], rec.To, next.To)
		default:
			*rec = next
		}
		return nil
	})
}

// checkCross fails for an old CA with a path length of zero, or with other constraints that the chain would break.
func checkCross(from, to authority.CA) error {
	cross, crossErr := from.CrossSign(to.Cert)
	leaf, err := to.SignClient(pkix.Name{CommonName: probeUser}, to.Key.Public(), time.Minute)
	if err := cmp.Or(crossErr, err); err != nil {
		return err
	}
	_, err = leaf.Verify(x509.VerifyOptions{
		Roots: chain.Pool([]*x509.Certificate{from.Cert}), Intermediates: chain.Pool([]*x509.Certificate{cross}), KeyUsages: leaf.ExtKeyUsage,
	})
	return err
}

// checkHost refuses a host whose programs take the CA from files that the steps do not write.
func (r *Rollover) checkHost(given authority.CA) error {
	api, apiErr := r.ReadPod(kubeadm.APIServer)
	controllers, controllersErr := r.ReadPod(kubeadm.ControllerManager)
	trusted, err := pemfile.Load(r.Path(kubeadm.CAFile))
	if err := cmp.Or(apiErr, controllersErr, err); err != nil {
		return err
	}
	ca, key, signer := r.Path(kubeadm.CAFile), r.Path(kubeadm.CAKeyFile), r.Path(signerFile)
	for _, flag := range []struct {
		pod     kubeadm.Pod
		name    string
		allowed []string
	}{
		{api, "client-ca-file", []string{ca}}, {api, kubeletCAFlag, []string{ca, ""}}, {controllers, "root-ca-file", []string{ca}},
		{controllers, signerCertFlag, []string{ca, signer}}, {controllers, signerKeyFlag, []string{key, signer}},
	} {
		if value := flag.pod.Flag(flag.name); !slices.Contains(flag.allowed, value) {
			return fmt.Errorf("%s has --%s=%s, and not %s; follow the procedure by hand", flag.pod.Component, flag.name, value, flag.allowed[0])
		}
	}
	for _, cert := range trusted.Certificates {
		if id := fleet.KeyID(cert); id != idOf(r.from) && (given.Cert == nil || id != idOf(given)) {
			return fmt.Errorf("%s also has the CA %s, which a rollover would drop; remove it, or name it with --new-ca", ca, id)
		}
	}
	if given.Cert != nil && idOf(given) == idOf(r.from) {
		return errors.New("the new CA has the key that signs now; name the other CA in " + ca)
	}
	if given.Cert != nil && exists(r.Path(retiredFile(idOf(given)))) {
		return fmt.Errorf("the CA %s was retired on this host; make a new one", idOf(given))
	}
	return nil
}

func (r *Rollover) turnBack(ctx context.Context) error {
	if done, joined := r.record.Done[r.name]; r.record.To == "" || done == finished() && r.record.Back || !joined && !r.record.Back {
		return errors.New("no rollover is under way on this host")
	}
	hosts, err := r.hosts(ctx)
	if err != nil {
		return err
	}
	if err := r.change(ctx, func(rec *record) error {
		switch {
		case rec.Back:
		case rec.Retiring:
			return errors.New("the old CA is retired, so there is no way back")
		case !rec.Begun:
			*rec = record{}
		default:
			*rec = record{From: rec.To, To: rec.From, Back: true, Begun: true, Done: map[string]int{}, Cross: rec.Cross}
		}
		return nil
	}); err != nil {
		return err
	}
	if r.record.To == "" {
		r.Say("No host had changed anything, so the rollover is called off.")
		return nil
	} else if len(hosts) > 1 {
		r.Say("Run certrotor rollover --back on each control-plane host.")
	}
	return r.loadCAs()
}

func (r *Rollover) hosts(ctx context.Context) (names []string, err error) {
	err = persist(ctx, func(ctx context.Context) error {
		nodes, err := kubeadm.ControlPlaneNodes(ctx, r.conn)
		names = []string{r.name}
		for _, node := range nodes {
			names = append(names, node.Name)
		}
		return err
	})
	return slices.Compact(slices.Sorted(slices.Values(names))), err
}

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
	r.Say("On each host, the API server restarts once or twice, the controller manager three times, and the scheduler twice. Each kubelet restarts about three times.")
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

// finish drops the cross-signed certificate if nothing needs it, and says what people must do.
func (r *Rollover) finish(ctx context.Context) error {
	if !r.record.Back && exists(r.Path(keptFile(r.record.From))) {
		if err := os.Rename(r.Path(keptFile(r.record.From)), r.Path(retiredFile(r.record.From))); err != nil {
			return err
		}
	}
	pods, err := r.evictOldPods(ctx, true)
	if err != nil {
		return err
	}
	var behind []string
	if !r.record.Back {
		behind = r.await(ctx, 0, r.nodes("", r.trusts))
	}
	if len(pods)+len(behind) == 0 || r.record.Compromised {
		if err := r.dropCross(ctx); err != nil {
			return err
		}
	}
	if r.record.Back {
		r.Say("The cluster is back on its old CA.")
		return nil
	}
	r.Say("The cluster's CA is now %s, and the old one is retired.", r.record.To)
	r.list("These pods may still trust the old CA, so restart them:", describePods(pods))
	r.list("These nodes are not known to trust the new CA:", behind)
	r.list("These nodes were left out. Each must join again, unless it has a host key:", r.leftOutNodes)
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
	return nil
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

func idOf(ca authority.CA) string { return fleet.KeyID(ca.Cert) }

// A kept file has a CA with its key. It is renamed when the CA is retired, so that no record can lead back to that.
func keptFile(id string) string    { return kubeadm.StateDir + "/ca-" + id + ".pem" }
func retiredFile(id string) string { return kubeadm.StateDir + "/retired-" + id + ".pem" }

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (r *Rollover) keep(ca authority.CA) error { return r.writeCA(keptFile(idOf(ca)), ca) }

func (r *Rollover) writeCA(file string, ca authority.CA) error {
	key, err := pemfile.EncodeKey(ca.Key)
	if err != nil {
		return err
	}
	return r.Write(file, append(pemfile.EncodeCertificates(ca.Cert.Raw), key...), 0o600)
}

// loadCAs reads those that the record names.
func (r *Rollover) loadCAs() (err error) {
	load := func(id string) (authority.CA, error) {
		return authority.Load(r.Path(keptFile(id)), r.Path(keptFile(id)))
	}
	if r.record.Done[r.name] >= len(steps) {
		r.to, err = r.CA()
		return err
	}
	from, fromErr := load(r.record.From)
	to, err := load(r.record.To)
	if err := cmp.Or(fromErr, err); err != nil {
		return fmt.Errorf("the ConfigMap kube-system/%s names a CA that this host does not have: %w", kubeadm.RolloverRecord, err)
	}
	r.from, r.to = from, to
	return nil
}

func (r *Rollover) hasOnly(id string) bool {
	trusted, _ := pemfile.Load(r.Path(kubeadm.CAFile))
	return len(trusted.Certificates) == 1 && fleet.KeyID(trusted.Certificates[0]) == id
}

func (r *Rollover) hasCross() bool { return exists(r.Path(kubeadm.CrossFile)) }

func loadNew(certFile, keyFile string) (authority.CA, error) {
	ca, err := authority.Load(certFile, keyFile)
	if err != nil {
		return ca, err
	}
	rsaKey, isRSA := ca.Cert.PublicKey.(*rsa.PublicKey)
	switch {
	case time.Now().Before(ca.Cert.NotBefore):
		return ca, fmt.Errorf("%s is not valid yet; check the clock of the host that made it", certFile)
	case chain.NearsItsEnd(ca.Cert):
		return ca, fmt.Errorf("%s ends at %s; make one that lasts longer", certFile, ca.Cert.NotAfter.Format(time.RFC3339))
	case isRSA && rsaKey.N.BitLen() < 2048 || !isRSA && ca.Cert.PublicKeyAlgorithm != x509.ECDSA:
		return ca, fmt.Errorf("%s has a key that kubeadm cannot use, or a weak one; use ECDSA, or RSA of 2048 bits or more", certFile)
	}
	return ca, nil
}

// makeLike returns a CA for ten years, as kubeadm makes it. Its name differs from the old one's, since some clients find an issuer by that alone.
func makeLike(old authority.CA) (_ authority.CA, err error) {
	var key crypto.Signer
	if public, isRSA := old.Cert.PublicKey.(*rsa.PublicKey); isRSA {
		key, err = rsa.GenerateKey(rand.Reader, max(public.N.BitLen(), 2048))
	} else {
		key, err = csr.P256.Generate()
	}
	if err != nil {
		return authority.CA{}, err
	}
	return authority.New("kubernetes-"+time.Now().UTC().Format("20060102-150405"), key, 10*365*24*time.Hour)
}
