package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/metrics"
)

type approveFlags struct {
	operator operatorFlags
	monitor  monitorFlags
	config   approver.Config
	rules    ruleFlags
	checkDNS bool

	withHosts bool
	hosts     approver.Hosts
}

func newApproveCommand(a *app) *cobra.Command {
	var f approveFlags
	cmd := &cobra.Command{
		Use:   "approve --allow-cidr CIDR...",
		Short: "Approve the serving CSRs of kubelets and certrotor agents",
		Long: `Decide requests to the signer kubernetes.io/kubelet-serving, which Kubernetes
never approves by itself.

A request is approved when it comes from the node in its subject, and every name
in it is allowed below and listed in the status of that Node alone. A request that
can never qualify is denied. Any other waits, and the log says for what.

A node writes its own status, so keep --allow-cidr and --allow-dns narrow. The names
in the API server's certificate go to control-plane Nodes only, and its Service IP
to none. Replicas with the same flags can run side by side.

With --hosts it also decides the nodes' client requests: see certrotor hosts --help.
With --signer it decides the CSRs of a signer that something else runs instead,
by the rules in certrotor sign --help.`,
		Example: `  # See what would happen, and change nothing
  certrotor approve --allow-cidr 10.0.0.0/16 --dry-run

  # Allow each node its own name, bare or in one domain
  certrotor approve --allow-cidr 10.0.0.0/16 --allow-dns '{node}(\.nodes\.example\.com)?'

  # Admit hosts by their pinned keys, and let only some kubelets do without
  certrotor approve --allow-cidr 10.0.0.0/16 --hosts --require-host-keys --plain-kubelets 'control-plane-\d+'

  # Keep a load balancer's IP from every node, and leave denials to a person
  certrotor approve --allow-cidr 10.0.0.0/16,fd00:10::/64 --reserve 10.0.0.10 --never-deny`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("max-lifetime") && f.config.MaxLifetime == 0 {
				return errors.New("--max-lifetime is 0; give a duration of 10m or more")
			}
			return f.run(cmd.Context(), a.log)
		},
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&f.rules.IPs, "allow-cidr", nil, "`range` of the IPs that nodes may have (required, repeatable)")
	flags.StringArrayVar(&f.rules.DNSNames, "allow-dns", nil,
		"`regexp` for a whole DNS name, in which {node} is the node's name (repeatable; default: {node})")
	flags.StringSliceVar(&f.config.Reserved, "reserve", nil, "IP or DNS `name` never to approve (repeatable)")
	durationVar(flags, &f.config.MaxLifetime, "max-lifetime", 0, "longest lifetime of a certificate; a CSR must then name one (default: up to 366d, or the signer's)")
	flags.StringVar(&f.config.MaxLifetimeExempt, "max-lifetime-exempt", "", "`regexp` for the whole names of kubelets, which cannot name a lifetime")
	flags.BoolVar(&f.checkDNS, "check-dns", false, "wait until each DNS name resolves only to the node's own allowed IPs")
	flags.BoolVar(&f.config.DryRun, "dry-run", false, "log verdicts, and write none")
	flags.BoolVar(&f.config.NeverDeny, "never-deny", false, "leave pending what would be denied")
	flags.BoolVar(&f.withHosts, "hosts", false, "also decide client CSRs, by the keys from certrotor hosts add")
	flags.BoolVar(&f.hosts.FirstUse, "first-use", false, "pin the first key for a name that has no Node, or that asks with its own valid certificate")
	flags.StringVar(&f.hosts.PlainKubelets, "plain-kubelets", "", "`regexp` for the whole names of nodes that need no host key while they have no pin")
	flags.BoolVar(&f.hosts.RequireKeys, "require-host-keys", false, "do not let a Node without a pin renew its own certificate")
	flags.StringVar(&f.rules.SignerName, "signer", "", "decide the CSRs of the custom signer with this `name` instead")
	f.rules.register(flags)
	f.operator.register(flags)
	f.monitor.register(flags)
	return cmd
}

func (f *approveFlags) run(ctx context.Context, log *slog.Logger) (err error) {
	config := f.config
	config.Logger = log
	switch rules := f.rules.rules(); {
	case rules.SignerName != "" && (f.withHosts || f.checkDNS):
		return errors.New("--hosts and --check-dns are for the kubelets' signers; run another approver for them")
	case rules.SignerName != "":
		config.Custom = &rules
	case len(rules.URIs)+len(rules.CommonNames)+len(rules.Organizations)+len(rules.Usages) > 0:
		return errors.New("--allow-uri, --allow-common-name, --allow-organization and --allow-usage need --signer")
	default:
		if config.AllowCIDRs, err = parseAllowedRanges(rules.IPs); err != nil {
			return err
		}
		config.AllowDNS = rules.DNSNames
	}
	if config.MaxLifetime == 0 && config.MaxLifetimeExempt != "" {
		return errors.New("--max-lifetime-exempt needs --max-lifetime")
	}
	if f.checkDNS {
		config.Resolver = net.DefaultResolver
	}
	switch {
	case f.withHosts:
		config.Hosts = &f.hosts
	case f.hosts.FirstUse || f.hosts.PlainKubelets != "" || f.hosts.RequireKeys:
		return errors.New("--first-use, --plain-kubelets and --require-host-keys need --hosts")
	}
	conn, err := f.operator.dial()
	if err != nil {
		return err
	}
	setClients(&config, conn)
	judge, err := approver.New(config)
	if err != nil {
		return fmt.Errorf("%w; see certrotor approve --help", err)
	}
	collector := metrics.Approver(judge.Status)
	if config.Custom != nil {
		collector = metrics.CustomApprover(config.Custom.SignerName, judge.Status)
	}
	monitor, err := f.monitor.listen(log, func() error { return judge.Status().Err }, collector)
	if err != nil {
		return err
	}
	return runTasks(ctx, judge.Run, monitor, func(ctx context.Context) error {
		if f.withHosts {
			return hosts.Guard(ctx, conn, log, config.DryRun)
		}
		return nil
	})
}

func setClients(config *approver.Config, conn *kube.Conn) {
	config.Ping = func(ctx context.Context) error { return cmp.Or(conn.Ping(ctx), conn.PingAnew(ctx)) }
	config.Requests, config.Nodes = kube.CSRs().On(conn, ""), kube.Nodes().On(conn, "")
	if config.Custom == nil {
		config.Services = kube.Services().On(conn, corev1.NamespaceDefault)
	}
	if h := config.Hosts; h != nil {
		h.Pins, h.Revocations = kube.ConfigMaps().On(conn, approver.HostsNamespace), kube.Secrets().On(conn, approver.HostsNamespace)
		h.Namespaces, h.Roles = kube.Namespaces().On(conn, ""), kube.Roles().On(conn, approver.HostsNamespace)
	}
}

func parseAllowedRanges(texts []string) (ranges []netip.Prefix, err error) {
	if len(texts) == 0 {
		return nil, errors.New("--allow-cidr is required, because a node can list any IP in its own status; " +
			"give the ranges of your nodes, as in --allow-cidr 10.0.0.0/16")
	}
	for _, text := range texts {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("--allow-cidr %q is not a range; write it as 10.0.0.0/16, 10.0.0.7/32 or fd00::/64", text)
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}
