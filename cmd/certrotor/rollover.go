package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/certrotor/certrotor/internal/cluster/rollover"
)

func newRolloverCommand(a *app) *cobra.Command {
	var r rollover.Rollover
	cmd := &cobra.Command{
		Use:   "rollover",
		Short: "Replace the CA of this kubeadm cluster",
		Long: `Replace the CA of this kubeadm cluster. Run it as root on each control-plane host, with all nodes adopted.

With one such host it makes the new CA. With several, give each the same files.
It does every step and every restart. After a kill or a reboot, the same command carries on.
The etcd CA, the front proxy's CA and sa.key are not replaced.

The exit code is 0 if the rollover has ended, 1 after a failure, and 2 if a gate is shut.`,
		Example: `  certrotor rollover --dry-run
  certrotor rollover --restart-pods
  certrotor rollover --new-ca new.crt --new-key new.key --selector '!powered-off'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if _, err := labels.Parse(r.Selector); err != nil {
				return fmt.Errorf("--selector: %w", err)
			}
			if cmd.Flags().Changed("new-ca") && (r.NewCert == "" || r.NewKey == "") {
				return errors.New("--new-ca or --new-key is empty")
			}
			if r.Host, err = kubeadmHost(a.log); err != nil {
				return err
			}
			r.Say = sayTo(cmd.OutOrStdout())
			if err = r.Run(cmd.Context()); errors.Is(err, rollover.ErrShut) {
				r.Say("Stopped: %v.", err)
				return exitCode(2)
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&r.NewCert, "new-ca", "", "`file` with the new CA's certificate")
	flags.StringVar(&r.NewKey, "new-key", "", "`file` with its key")
	flags.BoolVar(&r.RestartPods, "restart-pods", false, "evict the pods that are older than the new bundle, within their disruption budgets")
	flags.BoolVar(&r.Compromised, "compromised", false, "the old key is stolen, so do not cross-sign with it")
	flags.BoolVar(&r.DryRun, "dry-run", false, "print the plan and what would be stranded, and change nothing")
	flags.BoolVar(&r.Back, "back", false, "return to the old CA, until that is retired")
	flags.StringVarP(&r.Selector, "selector", "l", "", "leave out the Nodes that do not match this label `selector`")
	durationVar(flags, &r.Timeout, "timeout", 10*time.Minute, "how long each gate may stay shut")
	cmd.MarkFlagsRequiredTogether("new-ca", "new-key")
	cmd.MarkFlagsMutuallyExclusive("back", "compromised")
	return cmd
}
