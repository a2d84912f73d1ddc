package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/manager"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/node"
)

type agentFlags struct {
	certificateFlags
	daemonFlags
	name, kubeconfig, bootstrap string
	rotateClient, rotateServing bool
	types, cidrs, extra         []string
	certFile, keyFile           string
}

func newAgentCommand(a *app) *cobra.Command {
	var f agentFlags
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Keep this node's client and serving certificates valid",
		Long: `Keep this node's client and serving certificates valid.

The agent trades a bootstrap token for a client certificate, writes --kubeconfig,
and asks for a serving certificate for the addresses of its Node. It asks again
when they change, and when a certificate is due.

With --tls-cert-file it follows a pair that something else writes, and needs no cluster.`,
		Example: `  # Bootstrap, and keep both certificates in ` + defaultDir() + `
  certrotor agent --bootstrap-kubeconfig bootstrap.kubeconfig

  # Hand the serving certificate to nginx
  certrotor agent --out-dir /etc/nginx/tls --pid-file /run/nginx.pid

  # Serve a mounted Secret to the clients of one CA
  certrotor agent --tls-cert-file tls.crt --tls-private-key-file tls.key --client-ca-file ca.crt --serve :8443`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if f.certFile != "" && f.rotateServing && cmd.Flags().Changed("rotate-server-certificates") {
				return errors.New("--tls-cert-file and --rotate-server-certificates both give a serving certificate; drop one")
			}
			return f.run(cmd.Context(), a.log)
		},
	}
	f.register(cmd.Flags())
	return cmd
}

func (f *agentFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&f.name, "node-name", "", "`name` of this host's Node; also spelt --hostname-override (default: the host name)")
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if name == "hostname-override" {
			return "node-name"
		}
		return pflag.NormalizedName(name)
	})
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file`, written after a bootstrap (default: kubeconfig in --cert-dir)")
	flags.StringVar(&f.bootstrap, "bootstrap-kubeconfig", "", "kubeconfig `file` to use whenever there is no working client certificate")
	flags.BoolVar(&f.rotateClient, "rotate-certificates", true, "keep a client certificate; if false, use --kubeconfig as it is")
	flags.BoolVar(&f.rotateServing, "rotate-server-certificates", true, "keep a serving certificate")
	flags.StringSliceVar(&f.types, "address-type", nil, "take only addresses of this `type`, such as InternalIP; repeatable")
	flags.StringSliceVar(&f.cidrs, "address-cidr", nil, "take only IPs in this `CIDR`; repeatable")
	flags.StringSliceVar(&f.extra, "extra-name", nil, "also ask for this DNS `name` or IP; repeatable")
	f.certificateFlags.register(flags)
	flags.StringVar(&f.certFile, "tls-cert-file", "", "follow the serving certificate in this `file`, and ask for none")
	flags.StringVar(&f.keyFile, "tls-private-key-file", "", "`file` with the key of --tls-cert-file (default: the same file)")
	f.daemonFlags.register(flags)
}

func (f *agentFlags) run(ctx context.Context, log *slog.Logger) error {
	d := daemon{log: log}
	if f.keyFile != "" && f.certFile == "" {
		return errors.New("--tls-private-key-file needs --tls-cert-file")
	}
	if f.certFile != "" {
		if err := d.followPair(f.certFile, cmp.Or(f.keyFile, f.certFile)); err != nil {
			return err
		}
	}
	if f.certFile == "" || f.kubeconfig != "" || f.bootstrap != "" {
		if err := f.addNode(&d); err != nil {
			return err
		}
	} else if f.serve == "" && f.metrics.addr == "" && !f.delivery.wanted() && !f.once {
		return errors.New("nothing would use --tls-cert-file; add --serve, --out-dir, --exec or --pid-file")
	}
	return d.run(ctx, f.daemonFlags)
}

func (f *agentFlags) addNode(d *daemon) error {
	config, err := f.nodeConfig(d.log)
	if err != nil {
		return err
	}
	n, err := node.New(config)
	if err != nil {
		return err
	}
	problem := func() error { return errors.Join(n.Status().WatchErr, n.Status().KubeconfigErr) }
	for _, c := range []struct {
		name, prefix string
		manager      *manager.Manager
	}{{"serving", node.ServingPrefix, n.Serving()}, {"client", node.ClientPrefix, n.Client()}} {
		if c.manager != nil {
			d.keep(c.name, f.certificate(c.prefix, c.manager, problem))
		}
	}
	d.tasks, d.collectors = append(d.tasks, n.Run), append(d.collectors, metrics.Node(n.Status))
	d.readiness = append(d.readiness, n.Ready)
	d.confirmed = func() error { return n.Status().WatchErr }
	d.stored = func() error { return n.Status().KubeconfigErr }
	return nil
}

func (f *agentFlags) nodeConfig(log *slog.Logger) (node.Config, error) {
	config := node.Config{
		Name: f.name, Dir: f.dir, Kubeconfig: cmp.Or(f.kubeconfig, filepath.Join(f.dir, "kubeconfig")), BootstrapKubeconfig: f.bootstrap,
		NoClient: !f.rotateClient, NoServing: !f.rotateServing || f.certFile != "", Addresses: node.Addresses{Extra: f.extra},
		KeyType: f.key(), Lifetime: f.lifetime, Window: f.window, Keep: f.keep, Logger: log,
	}
	if _, err := os.Stat(config.Kubeconfig); os.IsNotExist(err) && f.bootstrap == "" {
		return config, fmt.Errorf("there is no kubeconfig at %s; pass --bootstrap-kubeconfig to make one, or --kubeconfig", config.Kubeconfig)
	}
	if !f.rotateServing && f.certFile == "" && f.serve != "" {
		return config, errors.New("--serve needs a serving certificate; drop --rotate-server-certificates=false, or pass --tls-cert-file")
	}
	for _, kind := range f.types {
		config.Addresses.Types = append(config.Addresses.Types, corev1.NodeAddressType(kind))
	}
	for _, text := range f.cidrs {
		cidr, err := netip.ParsePrefix(text)
		if err != nil {
			return config, fmt.Errorf("--address-cidr %q is not a CIDR; write it like 10.0.0.0/8", text)
		}
		config.Addresses.CIDRs = append(config.Addresses.CIDRs, cidr)
	}
	return config, f.validate()
}
