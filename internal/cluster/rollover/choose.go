package rollover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// choose picks the rollover to work on: the one under way, or a new one. It leaves r.to empty if there is nothing to do.
func (r *Rollover) choose(ctx context.Context) (err error) {
	if r.record, err = r.read(ctx); err != nil {
		return err
	}
	var given authority.CA
	run := invocation{host: r.name, compromised: r.Compromised, hasCross: r.hasCross()}
	if r.NewCert != "" {
		if given, err = loadNew(r.NewCert, r.NewKey); err != nil {
			return err
		}
		run.given = idOf(given)
	}
	if _, joined := r.record.Done[r.name]; !joined && r.record.Retiring && r.hasOnly(r.record.To) { // This host came later.
		r.record.Done[r.name] = finished()
	}
	if r.Back {
		return r.turnBack(ctx)
	}
	if resume, err := run.resumes(r.record); err != nil {
		return err
	} else if !resume {
		return r.begin(ctx, given)
	}
	if err := r.loadCAs(); err != nil {
		return err
	}
	return r.update(ctx, func(rec *record) error { rec.Compromised = rec.Compromised || r.Compromised; return nil })
}

// An invocation is a run without --back, on one host.
type invocation struct {
	// given is the ID of --new-ca, if any.
	host, given           string
	compromised, hasCross bool
}

// resumes reports whether the run carries on with the recorded rollover. If not, it begins one, or joins one that others have begun.
func (i invocation) resumes(rec record) (bool, error) {
	done, joined := rec.Done[i.host]
	isOver, hasOtherCA := joined && done == finished(), i.given != "" && i.given != rec.To
	switch {
	case rec.To == "" || isOver && !i.hasCross:
		return false, nil
	case isOver && i.compromised && i.given != rec.To: // A stolen key does not wait for old pods.
		return false, nil
	case isOver && hasOtherCA:
		return false, errors.New("old pods or nodes may still rely on the last rollover's cross-signed certificate; certrotor rollover with no flags names them, or drops it")
	case rec.Back && i.compromised:
		return false, errors.New("the last rollover is on its way back to the old CA; let certrotor rollover --back finish, and then run this again")
	case hasOtherCA:
		return false, fmt.Errorf("the rollover to the CA %s is not finished, and --new-ca is the CA %s; finish it with that CA's files, or use --back", rec.To, i.given)
	case !joined && !rec.Back && i.given == "":
		return false, fmt.Errorf("another host has begun a rollover to the CA %s; give this one the same --new-ca and --new-key", rec.To)
	}
	return joined || rec.Back, nil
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
	if given.Cert != nil && disk.Exists(r.Path(retiredFile(idOf(given)))) {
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
