package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/crypto/ssh"
	"sigs.k8s.io/yaml"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
	"github.com/certrotor/certrotor/internal/pin"
)

type hostsAddFlags struct {
	operator operatorFlags
	options  hosts.AddOptions
	format   string
}

func newHostsAddCommand() *cobra.Command {
	var f hostsAddFlags
	cmd := &cobra.Command{
		Use:   "add [NAME] FILE | NAME FINGERPRINT",
		Short: "Pin a host's key to its Node's name",
		Long: `Pin a host's public keys to its Node's name.

FILE, which may be -, has keys in OpenSSH's one-line form, or is a known_hosts
file or the output of ssh-keyscan. Without NAME, every host in it is pinned.
A FINGERPRINT picks the key of a host that waits.`,
		Example: `  certrotor hosts add worker-1 worker-1.pub
  ssh-keyscan worker-1 worker-2 | certrotor hosts add -

  # Print the pins for a Git repository; this needs no cluster
  certrotor hosts add known_hosts --dry-run -o yaml`,
		Args: cobra.RangeArgs(1, 2),
		RunE: f.run,
	}
	cmd.Flags().BoolVar(&f.options.Replace, "replace", false, "take the place of the host's pinned or revoked keys, as for new hardware")
	cmd.Flags().BoolVar(&f.options.DryRun, "dry-run", false, "say what would change, and change nothing")
	cmd.Flags().StringVarP(&f.format, "output", "o", "text", "`format`: text, or with --dry-run yaml")
	f.operator.register(cmd.Flags())
	return cmd
}

func (f *hostsAddFlags) run(cmd *cobra.Command, args []string) error {
	if f.format != "text" && (f.format != "yaml" || !f.options.DryRun) {
		return errors.New("--output is text, or with --dry-run yaml")
	}
	keys, err := f.readKeys(cmd, args)
	if err != nil {
		return err
	}
	registry := hosts.Empty()
	if f.format == "text" {
		if registry, err = f.operator.readHosts(cmd); err != nil {
			return err
		}
	}
	if !f.options.DryRun {
		protectHosts(cmd, registry.Conn())
	}
	var failure error
	for _, host := range slices.Sorted(maps.Keys(keys)) {
		added, err := registry.Add(cmd.Context(), host, keys[host], f.options)
		switch {
		case errors.As(err, new(hosts.Conflict)):
			cmd.PrintErrln("certrotor:", err)
			failure = exitCode(1)
		case err != nil:
			return err
		case f.format == "yaml":
			text, _ := yaml.Marshal(pin.New(host, keys[host]...))
			_, _ = fmt.Fprintf(cmd.OutOrStdout(), "---\n%s", text)
		default:
			f.print(cmd, host, added)
		}
	}
	return failure
}

func (f *hostsAddFlags) print(cmd *cobra.Command, host string, added hosts.Addition) {
	outcome := "is pinned"
	if added.Unchanged {
		outcome = "was already pinned"
	} else if f.options.DryRun {
		outcome = "would be pinned"
	}
	_, _ = fmt.Fprintln(cmd.OutOrStdout(), host, outcome, "to", strings.Join(added.Fingerprints, " "))
	switch until := added.FormerExpiry.UTC().Format(time.RFC3339); {
	case added.FormerIsRefused && added.FormerExpiry.IsZero():
		cmd.PrintErrf("warning: the former host's certificate cannot write, but until it expires it can read the Secrets of the pods on %s\n", host)
	case !added.FormerExpiry.After(time.Now()):
	case added.FormerIsRefused:
		cmd.PrintErrf("warning: the former host's certificate cannot write, but until %s it can read the Secrets of the pods on %s\n", until, host)
	default:
		cmd.PrintErrf("warning: the former key's certificate can read and write as %s until %s; to refuse its writes, run certrotor hosts remove %[1]s, and add the new key again\n", host, until)
	}
}

// readKeys returns the keys that the arguments give to each host.
func (f *hostsAddFlags) readKeys(cmd *cobra.Command, args []string) (map[string][]ssh.PublicKey, error) {
	if len(args) == 1 {
		return readKeyFile(cmd, "", args[0])
	}
	host, err := hosts.Name(args[0])
	if err != nil {
		return nil, err
	}
	if !strings.HasPrefix(args[1], "SHA256:") {
		return readKeyFile(cmd, host, args[1])
	}
	registry, err := f.operator.readHosts(cmd)
	if err != nil {
		return nil, err
	}
	key, err := registry.Offered(host, args[1])
	return map[string][]ssh.PublicKey{host: {key}}, err
}

func readKeyFile(cmd *cobra.Command, host, path string) (map[string][]ssh.PublicKey, error) {
	input, name := cmd.InOrStdin(), "standard input"
	if path != "-" {
		// It may be a pipe, as from <(ssh-keyscan HOST).
		file, err := os.Open(path)
		if err != nil {
			return nil, fmt.Errorf("%w; see certrotor hosts add --help", err)
		}
		defer func() { _ = file.Close() }()
		input, name = file, path
	}
	keys, skipped, err := hosts.ReadKeys(input, host)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	for _, why := range skipped {
		cmd.PrintErrf("warning: %s: left out %v\n", oneLine(name), why)
	}
	return keys, nil
}

// onOneHost makes cmd take a host's name, and print what change returns.
func onOneHost(cmd *cobra.Command, change func(registry *hosts.Registry, host string) (string, error)) *cobra.Command {
	var operator operatorFlags
	operator.register(cmd.Flags())
	cmd.Args = cobra.ExactArgs(1)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		host, err := hosts.Name(args[0])
		if err != nil {
			return err
		}
		registry, err := operator.readHosts(cmd)
		if err != nil {
			return err
		}
		text, err := change(registry, host)
		_, _ = fmt.Fprint(cmd.OutOrStdout(), text)
		return err
	}
	return cmd
}

func newHostsRevokeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "revoke NAME",
		Short: "Cut a stolen host off",
		Long: `Revoke a host's key for good, refuse its writes at once, and delete its Node and
its pods. The output lists the Secrets that the host could read.

Kubernetes cannot stop its reads before its client certificate expires.`,
		Example: "  certrotor hosts revoke worker-1",
	}
	return onOneHost(cmd, func(registry *hosts.Registry, host string) (string, error) {
		evicted, err := registry.Revoke(cmd.Context(), host)
		if !evicted.CutOff {
			return "", err
		}
		reads := "The last client certificate on record has expired. One from before the pin could still read, until it expires."
		if expires := registry.Expiry(host); expires.IsZero() {
			reads = "Kubernetes cannot stop its reads until its client certificate expires. None is on record: allow for the signer's longest lifetime."
		} else if expires.After(time.Now()) {
			reads = "Kubernetes cannot stop its reads until its client certificate expires, at " + expires.UTC().Format(time.RFC3339) + "."
		}
		return host + " is revoked: it gets no further certificate, and its writes are refused.\n" + reads + "\n" + deleted(evicted, err) + exposed(evicted), err
	})
}

func deleted(e hosts.Eviction, err error) string {
	switch {
	case err != nil:
		return ""
	case e.HadNode:
		return fmt.Sprintf("Deleted its Node. Pods deleted: %d.\n", len(e.Pods))
	}
	return fmt.Sprintf("It had no Node. Pods deleted: %d.\n", len(e.Pods))
}

func exposed(e hosts.Eviction) (text string) {
	list := func(heading string, names []string) {
		if len(names) > 0 {
			text += heading + "\n"
		}
		for _, name := range names {
			text += "  " + oneLine(name) + "\n"
		}
	}
	list("Its pods named these Secrets, so it could read them. Replace them:", e.Secrets)
	list("It could act as these service accounts while their pods existed. Check what they did:", e.ServiceAccounts)
	if e.WasControlPlane {
		text += "It was a control-plane Node. If it held the cluster's CA key, replace that CA: no revocation helps against it.\n"
	}
	return text
}

func newHostsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Retire a host",
		Long: `Refuse a host's certificates, delete its pin, its Node and its pods, and free its
name. Drain the Node first. A key that was revoked stays so.

With --force, only delete the pin and lift the revocation, which cuts nothing off.
With --earlier, only lift the refusal of the hosts that had the name before.`,
		Example: "  certrotor hosts remove worker-1",
	}
	force := cmd.Flags().Bool("force", false, "forget the host and lift its revocation, so that its certificate works and renews")
	earlier := cmd.Flags().Bool("earlier", false, "let the keys and certificates of the name's earlier hosts work again")
	cmd.MarkFlagsMutuallyExclusive("force", "earlier")
	return onOneHost(cmd, func(registry *hosts.Registry, host string) (string, error) {
		switch {
		case *earlier:
			if err := registry.LiftEarlier(cmd.Context(), host); err != nil {
				return "", err
			}
			return "The keys and certificates of the earlier hosts named " + host + " are no longer refused.\n", nil
		case *force:
			lifted, err := registry.Forget(cmd.Context(), host)
			if err != nil {
				return "", err
			}
			text := host + " is removed."
			if lifted {
				text = host + " is removed, and its revocation is lifted."
			}
			return text + " A valid certificate of its own works, and renews unless the approver has --require-host-keys.\n", nil
		}
		evicted, err := registry.Remove(cmd.Context(), host)
		if err != nil {
			return "", err
		}
		return host + " is removed: its certificates cannot write, and its name is free.\n" + deleted(evicted, nil), nil
	})
}

func newHostsEnforceCommand() *cobra.Command {
	var operator operatorFlags
	cmd := &cobra.Command{
		Use:   "enforce",
		Short: "Put the stored revocations in force",
		Long: `Write the admission policies from the Secret of revocations, and delete the Nodes
and pods of revoked hosts. The other commands do that by themselves. Run this after
an upgrade, a restore, or an edit of that Secret.`,
		Example: "  certrotor hosts enforce",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			registry, err := operator.readHosts(cmd)
			if err != nil {
				return err
			}
			err = registry.Enforce(cmd.Context(), func(host string, e hosts.Eviction) {
				_, _ = fmt.Fprintf(cmd.OutOrStdout(), "%s is revoked, and still had a Node or pods. Pods found: %d.\n%s", host, len(e.Pods), exposed(e))
			})
			if err == nil {
				_, err = fmt.Fprintln(cmd.OutOrStdout(), "The revocations are in force, and the pins are protected from deletion.")
			}
			return err
		},
	}
	operator.register(cmd.Flags())
	return cmd
}
