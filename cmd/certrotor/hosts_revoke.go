package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/cluster/hosts"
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
