package main

import (
	"cmp"
	"crypto"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"

	"github.com/certrotor/certrotor/hostkey"
	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/keys"
	"github.com/certrotor/certrotor/keys/tpm"
)

func newHostsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "hosts",
		Short: "Admit and revoke hosts by their own keys",
		Long: `A host that signs its requests with a pinned key needs no secret in its image,
comes back by itself after its certificate has expired, and can be cut off.

The cluster needs deploy/hosts and "certrotor approve --hosts".`,
		Example: `  # On the host
  certrotor hosts key --host-key /var/lib/certrotor/host.key > worker-1.pub

  # With an administrator's kubeconfig
  certrotor hosts add worker-1 worker-1.pub
  certrotor hosts kubeconfig > hosts.kubeconfig

  # On the host
  certrotor agent --host-key /var/lib/certrotor/host.key --bootstrap-kubeconfig hosts.kubeconfig`,
		// Without these, a mistyped subcommand would print the help and succeed.
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newHostsKeyCommand(), newHostsAddCommand(), newHostsListCommand(),
		newHostsRevokeCommand(), newHostsRemoveCommand(), newHostsEnforceCommand(), newHostsKubeconfigCommand())
	return cmd
}

func (f *operatorFlags) readHosts(cmd *cobra.Command) (*hosts.Registry, error) {
	conn, err := f.dialPatiently(cmd)
	if err != nil {
		return nil, err
	}
	return hosts.Read(cmd.Context(), conn)
}

// protectHosts only warns, since whoever may pin a host need not have the right to write an admission policy.
func protectHosts(cmd *cobra.Command, conn *kube.Conn) {
	if err := hosts.Protect(cmd.Context(), conn); err != nil {
		cmd.PrintErrf("warning: the pins and revocations may be unprotected; as an administrator, run certrotor hosts enforce: %s\n", oneLine(err.Error()))
	}
}

func newHostsListCommand() *cobra.Command {
	var operator operatorFlags
	var format string
	var all bool
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "Show the hosts that are pinned, revoked or waiting",
		Example: "  certrotor hosts list -o json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if format != "text" && format != "json" {
				return fmt.Errorf("--output %q is neither text nor json", format)
			}
			registry, err := operator.readHosts(cmd)
			if err != nil {
				return err
			}
			if format == "text" {
				return printHosts(cmd.OutOrStdout(), registry.Hosts(all))
			}
			return printJSON(cmd.OutOrStdout(), "hosts", registry.Hosts(all))
		},
	}
	cmd.Flags().StringVarP(&format, "output", "o", "text", "`format`: text or json")
	cmd.Flags().BoolVar(&all, "all", false, "also show removed hosts, whose certificates stay refused")
	operator.register(cmd.Flags())
	return cmd
}

func printHosts(out io.Writer, all []hosts.Host) error {
	var admit, notes []string
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tSTATE\tCERTIFICATE EXPIRES\tKEYS")
	for _, host := range all {
		expires := "-"
		if !host.CertificateExpires.IsZero() {
			expires = host.CertificateExpires.UTC().Format(time.RFC3339)
		}
		keys := slices.Clone(host.Fingerprints)
		for _, fingerprint := range host.RevokedFingerprints {
			keys = append(keys, "(revoked: "+fingerprint+")")
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", host.Name, host.State, expires, oneLine(cmp.Or(host.Problem, strings.Join(keys, " "), "-")))
		if !host.CloneSeen.IsZero() {
			notes = append(notes, fmt.Sprintf("\n%s has a clone: a superseded certificate renewed at %s. Revoke it, and give each machine a key of its own.\n",
				host.Name, host.CloneSeen.UTC().Format(time.RFC3339)))
		}
		if host.Admit != "" {
			admit = append(admit, "  "+host.Admit+"\n")
		}
	}
	_, _ = io.WriteString(table, strings.Join(notes, ""))
	if len(admit) > 0 {
		_, _ = io.WriteString(table, "\nAnyone with the shared credential can ask for any name. Compare the key with the host's own, then:\n"+strings.Join(admit, ""))
	}
	return table.Flush()
}

func newHostsKubeconfigCommand() *cobra.Command {
	var operator operatorFlags
	var server string
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Print the credential that all hosts share",
		Long: `Print a kubeconfig for agent --bootstrap-kubeconfig. It never expires, and can
only read CSRs and file small ones for a node's client certificate, so
it can go into a disk image.`,
		Example: "  certrotor hosts kubeconfig --server https://api.example.com:6443 > hosts.kubeconfig",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if parsed, err := url.Parse(server); server != "" && (err != nil || parsed.Scheme != "https" || parsed.Host == "") {
				return fmt.Errorf("--server %q is not a URL such as https://api.example.com:6443", server)
			}
			config, err := operator.restConfig()
			if err != nil {
				return err
			}
			conn, err := operator.dialPatiently(cmd)
			if err != nil {
				return err
			}
			text, err := hosts.Kubeconfig(cmd.Context(), conn, config, server)
			if err != nil {
				return err
			}
			protectHosts(cmd, conn)
			_, err = cmd.OutOrStdout().Write(text)
			return err
		},
	}
	cmd.Flags().StringVar(&server, "server", "", "`URL` at which hosts reach the API server (default: that in your own kubeconfig)")
	operator.register(cmd.Flags())
	return cmd
}

const hostKeyUsage = "`key` that identifies this host: a file, which is made if it is missing, or tpm:PATH"

func newHostsKeyCommand() *cobra.Command {
	var name string
	cmd := &cobra.Command{
		Use:   "key --host-key KEY",
		Short: "Print the public half of this host's key, and make the key if there is none",
		Example: `  certrotor hosts key --host-key /etc/ssh/ssh_host_ed25519_key
  certrotor hosts key --host-key tpm:/dev/tpmrm0`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if name == "" {
				return errors.New("--host-key is required; name a file, or tpm:" + tpm.DefaultPath)
			}
			key, err := openHostKey(name, hostkey.LoadOrCreate)
			if err := cmp.Or(err, keys.Check(key)); err != nil {
				return err
			}
			public, err := ssh.NewPublicKey(key.Public())
			if err != nil {
				return err
			}
			_, err = cmd.OutOrStdout().Write(ssh.MarshalAuthorizedKey(public))
			return err
		},
	}
	cmd.Flags().StringVar(&name, "host-key", "", hostKeyUsage)
	return cmd
}

// openHostKey leaves a TPM alone until its key is used.
func openHostKey(name string, load func(path string) (crypto.Signer, error)) (crypto.Signer, error) {
	if device, named := parseTPM(name); named {
		return device.HostKey(), nil
	}
	return load(name)
}

// parseTPM takes tpm and tpm:PATH.
func parseTPM(text string) (device tpm.Device, named bool) {
	scheme, path, _ := strings.Cut(text, ":")
	if !strings.EqualFold(scheme, "tpm") {
		return tpm.Device{}, false
	}
	return tpm.Device{Path: path}, true
}
