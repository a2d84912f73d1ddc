package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/trust"
)

// trustFlags are also an entry of trust in the configuration file.
type trustFlags struct {
	from, to           []string
	overlap            time.Duration
	sshKey, knownHosts string
	operator           operatorFlags
}

func newTrustCommand(a *app) *cobra.Command {
	var f trustFlags
	var once bool
	var monitor monitorFlags
	cmd := &cobra.Command{
		Use:   "trust --from SOURCE... --to TARGET...",
		Short: "Carry a CA bundle to files, other machines, ConfigMaps, Secrets, webhooks, CRDs and APIServices",
		Long: `Merge the CAs of the sources, and keep them in every target. Repeat --from and
--to for more than one. A source that is empty, damaged or missing keeps its
last good CAs, and a private key never reaches a target.

Sources:
  file:PATH
  configmap:NAMESPACE/NAME/KEY
  secret:NAMESPACE/NAME/KEY
  clustertrustbundle:SIGNER

Targets:
  file:PATH
  sftp://USER@HOST[:PORT]/PATH
  configmap:NAMESPACE/NAME/KEY
  secret:NAMESPACE/NAME/KEY
  mutatingwebhook:NAME
  validatingwebhook:NAME
  crd:NAME
  apiservice:NAME`,
		Example: `  # Keep a node's client CA file current.
  certrotor trust --from configmap:kube-system/kube-root-ca.crt/ca.crt \
    --to file:/etc/kubernetes/kubelet-ca.crt

  # Keep a webhook's caBundle right.
  certrotor trust --from secret:shop/webhook-tls/ca.crt --to validatingwebhook:shop

  # Copy a bundle to a Windows node, and exit.
  certrotor trust --once --from file:ca.crt --to sftp://core@win-1/C:/k/kubelet-ca.crt`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return errors.New("put --from before each source, and --to before each target")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), a.log, once, monitor) },
	}
	f.register(cmd.Flags())
	cmd.Flags().BoolVar(&once, "once", false, "sync once and exit: 0 if every target is right, 1 if not")
	monitor.register(cmd.Flags())
	return cmd
}

func (f *trustFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.from, "from", nil, "a `source` of CAs (repeatable)")
	flags.StringArrayVar(&f.to, "to", nil, "a `target` for the bundle (repeatable)")
	durationVar(flags, &f.overlap, "overlap", trust.DefaultOverlap, "how long a CA stays in caBundle targets after it leaves the sources; 0 for a compromised CA")
	flags.StringVar(&f.sshKey, "ssh-key", "", "private key `file` for SFTP targets (default: id_ed25519, id_ecdsa or id_rsa in ~/.ssh)")
	flags.StringVar(&f.knownHosts, "ssh-known-hosts", "", "`file` with the host keys of SFTP targets (default: ~/.ssh/known_hosts)")
	f.operator.register(flags)
}

func (f *trustFlags) config() (trust.Config, error) {
	if len(f.from) == 0 || len(f.to) == 0 {
		return trust.Config{}, errors.New("--from and --to are required; see certrotor trust --help")
	}
	config := trust.Config{Overlap: &f.overlap, SSHKeyFile: f.sshKey, KnownHostsFile: f.knownHosts}
	for _, name := range f.from {
		config.Sources = append(config.Sources, trust.Source(name))
	}
	for _, name := range f.to {
		config.Targets = append(config.Targets, trust.Target(name))
	}
	return config, nil
}

func (f *trustFlags) run(ctx context.Context, log *slog.Logger, once bool, port monitorFlags) error {
	config, err := f.config()
	if err != nil {
		return err
	}
	config.Cluster, config.Logger = f.operator.restConfig, log
	syncer, err := trust.New(config)
	if err != nil {
		return fmt.Errorf("%w; see certrotor trust --help", err)
	}
	if once {
		return syncer.Once(ctx)
	}
	monitor, err := port.listen(log, syncer.Ready, metrics.Trust(syncer.Status))
	if err != nil {
		return err
	}
	return runTasks(ctx, syncer.Run, monitor)
}
