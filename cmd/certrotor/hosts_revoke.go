package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/hosts"
)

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
		registry, err := operator.readHosts(cmd.Context())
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
		Short: "Cut a host off",
		Long: `Refuse a host's writes at once, and give it no further certificate.

Kubernetes cannot stop its reads before its client certificate expires.`,
		Example: "  certrotor hosts revoke worker-1",
	}
	return onOneHost(cmd, func(registry *hosts.Registry, host string) (string, error) {
		expires, err := registry.Revoke(cmd.Context(), host)
		if err != nil {
			return "", err
		}
		reads := "The last client certificate on record has expired. One from before the pin could still read, until it expires."
		if expires.IsZero() {
			reads = "Kubernetes cannot stop its reads until its client certificate expires. None is on record: allow for the signer's longest lifetime."
		} else if expires.After(time.Now()) {
			reads = "Kubernetes cannot stop its reads until its client certificate expires, at " + expires.UTC().Format(time.RFC3339) + "."
		}
		if err := registry.CheckRevocationPolicy(cmd.Context()); err != nil {
			return host + " is revoked.\n" + reads + "\n", fmt.Errorf("its writes may still go through: %w", err)
		}
		return host + " is revoked: it gets no further certificate, and its writes are refused.\n" + reads + "\n", nil
	})
}

func newHostsRemoveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove NAME",
		Short: "Forget a host",
		Long: `Delete a host's pin and its revocation. This cuts nothing off: for that, revoke it.

A revoked host is kept until its client certificate has expired.`,
		Example: "  certrotor hosts remove worker-1",
	}
	force := cmd.Flags().Bool("force", false, "lift a revocation even though the host's certificate may still be valid")
	return onOneHost(cmd, func(registry *hosts.Registry, host string) (string, error) {
		expires, err := registry.Remove(cmd.Context(), host, *force)
		switch {
		case err != nil:
			return "", err
		case expires.After(time.Now()):
			return host + " is removed. Its client certificate works until " + expires.UTC().Format(time.RFC3339) + ".\n", nil
		}
		return host + " is removed.\n", nil
	})
}
