package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	certv1 "k8s.io/api/certificates/v1"

	"github.com/certrotor/certrotor/approver"
	"github.com/certrotor/certrotor/metrics"
	"github.com/certrotor/certrotor/signer"
	"github.com/certrotor/certrotor/trust"
)

// ruleFlags are the rules of sign and approve. Without a signer, approve has only the first two.
type ruleFlags struct {
	approver.Custom
	usages []string
}

func (f *ruleFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.URIs, "allow-uri", nil, "`rule` for a URI, such as a SPIFFE ID (repeatable)")
	flags.StringArrayVar(&f.CommonNames, "allow-common-name", nil, "`rule` for a common name that is not one of the CSR's DNS names (repeatable)")
	flags.StringArrayVar(&f.Organizations, "allow-organization", nil, "`rule` for an organization in the subject (repeatable)")
	flags.StringSliceVar(&f.usages, "allow-usage", nil, "key `usage` to allow besides those of TLS, such as \"ipsec tunnel\" (repeatable)")
}

func (f *ruleFlags) rules() approver.Custom {
	rules := f.Custom
	for _, usage := range f.usages {
		rules.Usages = append(rules.Usages, certv1.KeyUsage(strings.ToLower(usage)))
	}
	return rules
}

func newSignCommand(a *app) *cobra.Command {
	var (
		config   signer.Config
		rules    ruleFlags
		publish  []string
		operator operatorFlags
		monitor  monitorFlags
	)
	cmd := &cobra.Command{
		Use:   "sign --signer NAME --ca CA --allow-dns RULE...",
		Short: "Decide and sign the CSRs of a signer of your own",
		Long: `Decide and sign the CSRs of a signer of your own. Nothing is allowed without a rule.

A rule is a regular expression for a whole name, with a word that ties it to the requester:
{node} for a node, {namespace} and {serviceaccount} for a service account, or {user}.
A rule without {node}, {namespace} or {user} must end in " for user:NAME" or " for group:NAME".

A Secret that is missing gets a new CA, which renews itself. A CA that you give is followed,
and never written. Replicas with the same flags can run side by side.`,
		Example: `  # Each node gets its own name, from a CA that this makes
  certrotor sign --signer example.com/internal --ca secret:pki/internal-ca \
    --publish configmap:pki/internal-ca/ca.crt --allow-dns '{node}\.db\.example\.com'

  # SPIFFE IDs for service accounts, and one shared name for a group
  certrotor sign --signer example.com/internal --ca file:intermediate.crt \
    --allow-uri 'spiffe://example\.com/ns/{namespace}/sa/{serviceaccount}' --allow-dns 'db\.example\.com for group:dbas'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if rules.SignerName == "" || config.CA == "" {
				return errors.New("--signer and --ca are required; see certrotor sign --help")
			} else if config.MaxLifetime <= 0 || config.CALifetime <= 0 {
				return errors.New("--max-lifetime and --ca-lifetime must be above zero")
			}
			config.Rules, config.Cluster, config.Logger = rules.rules(), operator.restConfig, a.log
			for _, target := range publish {
				config.Publish = append(config.Publish, trust.Target(target))
			}
			s, err := signer.New(config)
			if err != nil {
				return fmt.Errorf("%w; see certrotor sign --help", err)
			}
			ready := func() error { status := s.Status(); return cmp.Or(status.CAErr, status.Err) }
			serve, err := monitor.listen(a.log, ready, signerMetrics(rules.SignerName, s)...)
			if err != nil {
				return err
			}
			return runTasks(cmd.Context(), s.Run, serve)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&rules.SignerName, "signer", "", "`name` of the signer, such as example.com/internal (required)")
	flags.StringVar(&config.CA, "ca", "", "`source` of the CA: secret:NAMESPACE/NAME, or file:PATH (required)")
	flags.StringArrayVar(&publish, "publish", nil, "keep the CA bundle in this `target` of certrotor trust, such as configmap:NAMESPACE/NAME/KEY (repeatable)")
	flags.StringArrayVar(&rules.DNSNames, "allow-dns", nil, "`rule` for a DNS name (repeatable)")
	flags.StringSliceVar(&rules.IPs, "allow-cidr", nil, "`range` in which a node may have the IPs of its Node, or a named user or group any IP (repeatable)")
	rules.register(flags)
	flags.StringSliceVar(&config.Reserved, "reserve", nil, "IP or DNS `name` never to approve (repeatable)")
	durationVar(flags, &config.MaxLifetime, "max-lifetime", signer.DefaultMaxLifetime, "longest lifetime of a certificate")
	durationVar(flags, &config.CALifetime, "ca-lifetime", signer.DefaultCALifetime, "lifetime of a CA that this makes")
	flags.BoolVar(&config.DryRun, "dry-run", false, "log verdicts, and write nothing")
	flags.BoolVar(&config.NeverDeny, "never-deny", false, "leave pending what would be denied")
	operator.register(flags)
	monitor.register(flags)
	return cmd
}

func signerMetrics(signerName string, s *signer.Signer) []prometheus.Collector {
	gauge := func(name, help string, read func(signer.Status) int64) prometheus.Collector {
		options := prometheus.GaugeOpts{Name: "certrotor_signer_ca_" + name, Help: help, ConstLabels: prometheus.Labels{"signer": signerName}}
		return prometheus.NewGaugeFunc(options, func() float64 { return float64(read(s.Status())) })
	}
	return []prometheus.Collector{
		metrics.CustomApprover(signerName, func() approver.Status { return s.Status().Status }),
		gauge("healthy", "0 while the CA cannot be read, renewed or published.", func(status signer.Status) int64 { return map[bool]int64{true: 1}[status.CAErr == nil] }),
		gauge("expiry_timestamp_seconds", "When the CA that signs ends, or 0 if there is none.", func(status signer.Status) int64 { return max(0, status.NotAfter.Unix()) }),
	}
}
