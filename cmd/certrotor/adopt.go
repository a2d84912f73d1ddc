package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/agent/inspect"
	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
)

func newAdoptCommand(a *app) *cobra.Command {
	var adoption kubeadm.Adoption
	var undo bool
	cmd := &cobra.Command{
		Use:   "adopt",
		Short: "Have the agent keep all certificates of this kubeadm host",
		Long: `Have the agent keep all certificates of this kubeadm host. Run it as root, with the package installed.

The agent then keeps the kubelet's two certificates and its CAs, and reports to certrotor
fleet. On a control-plane host it also renews kubeadm's certificates. The cluster needs the chart.

Nothing changes unless the cluster answers a request. The command ends when the
kubelet works, and can be run again.`,
		Example: `  certrotor adopt
  certrotor adopt --host-key /etc/ssh/ssh_host_ed25519_key --bootstrap-kubeconfig hosts.kubeconfig
  certrotor adopt --undo`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			adoption.Say, adoption.CheckAgent = sayTo(cmd.OutOrStdout()), checkAdoptedAgent
			if adoption.Host, err = kubeadmHost(a.log); undo && os.Geteuid() == 0 {
				return adoption.Undo(cmd.Context()) // It needs no kubeadm.
			} else if err != nil {
				return err
			}
			if err := openAdoptedKey(&adoption); err != nil {
				return err
			}
			return adoption.Adopt(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&adoption.HostKeyName, "host-key", "", hostKeyUsage)
	flags.StringVar(&adoption.Bootstrap, "bootstrap-kubeconfig", "", "kubeconfig `file` with the hosts' shared credential, for --host-key")
	flags.BoolVar(&adoption.DryRun, "dry-run", false, "make the checks, and print what would change")
	flags.BoolVar(&undo, "undo", false, "stop the agent, and have the kubelet rotate its own certificates")
	cmd.MarkFlagsRequiredTogether("host-key", "bootstrap-kubeconfig")
	return cmd
}

// sayTo returns a function that prints one line.
func sayTo(out io.Writer) func(string, ...any) {
	return func(format string, values ...any) {
		indent := format[:len(format)-len(strings.TrimLeft(format, " "))]
		_, _ = fmt.Fprintln(out, indent+oneLine(fmt.Sprintf(format, values...)))
	}
}

func kubeadmHost(log *slog.Logger) (host kubeadm.Host, err error) {
	host = kubeadm.Host{Dir: kubeadm.Dir, Log: log}
	if os.Geteuid() != 0 {
		return host, errors.New("run this as root")
	}
	if host.Kubeadm, err = exec.LookPath("kubeadm"); err != nil {
		return host, errors.New("there is no kubeadm on the PATH")
	}
	return host, nil
}

func openAdoptedKey(a *kubeadm.Adoption) (err error) {
	if a.HostKeyName == "" {
		return nil
	}
	if _, inTPM := parseTPM(a.HostKeyName); !inTPM {
		a.HostKeyName, _ = filepath.Abs(a.HostKeyName)
	}
	if strings.HasPrefix(a.HostKeyName, "/tmp/") || strings.HasPrefix(a.HostKeyName, "/var/tmp/") {
		return errors.New("the agent cannot read a host key in a temporary folder; move it")
	}
	load := hostkey.LoadOrCreate
	if a.DryRun {
		load = hostkey.Load
	}
	a.HostKey, err = openHostKey(a.HostKeyName, load)
	return err
}

// checkAdoptedAgent goes by what the command status would say. A CA that nears its end does not keep a host from being adopted.
func checkAdoptedAgent(since time.Time) error {
	findings, err := inspect.Stores(kubeadm.KubeletCertDir, time.Now())
	if err == nil && len(findings) < 2 {
		return errors.New(kubeadm.KubeletCertDir + " lacks one of the kubelet's two certificates")
	}
	for _, f := range findings {
		if f.Agent == nil || !f.Agent.Running || f.Agent.Updated.Before(since.Truncate(time.Second)) {
			return errors.New("the agent does not run; see journalctl -u certrotor")
		}
		err = errors.Join(err, f.Conditions.Err(health.Freshness))
	}
	return err
}

// renewControlPlane renews all of kubeadm's certificates on this host.
func renewControlPlane(ctx context.Context, out io.Writer, log *slog.Logger) error {
	host, err := kubeadmHost(log)
	if err != nil {
		return err
	}
	if !host.IsControlPlane() {
		return errors.New("this host has no control plane; for the kubelet's certificates, name no folder")
	}
	unlock, err := host.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	renewed, err := host.Renew(ctx, func(kubeadm.Leaf) bool { return true })
	if err != nil {
		return err
	}
	for _, l := range renewed {
		sayTo(out)("%s: renewed, valid until %s", l.File, l.Cert.NotAfter.Format(time.RFC3339))
	}
	for _, l := range host.Leaves() {
		if !l.Renewable {
			err = errors.Join(err, fmt.Errorf("%s is not renewed, since its CA is external", l.File))
		}
	}
	return err
}
