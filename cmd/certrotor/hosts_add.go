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
