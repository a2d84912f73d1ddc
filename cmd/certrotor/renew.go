package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/agent/control"
	"github.com/certrotor/certrotor/store"
)

func newRenewCommand() *cobra.Command {
	var where pathFlags
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "renew [PATH]",
		Short: "Make a running agent rotate now, and wait for the result",
		Long: `Make a running agent or request rotate now, and wait for the result.

PATH is a folder, for every certificate in it, or one NAME-current.pem.`,
		Example: `  certrotor renew
  certrotor renew ` + defaultDir() + `/kubelet-server-current.pem`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			path := where.path(args)
			all, err := storesAt(path)
			if err == nil && len(all) == 0 {
				err = fmt.Errorf("%s holds no certificate that an agent keeps; name its --cert-dir, or a NAME-current.pem in it", path)
			}
			if err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			for _, files := range keptNow(all) {
				say := func(text string) { _, _ = fmt.Fprintln(cmd.OutOrStdout(), oneLine(files.Prefix+": "+text)) }
				leaf, err := control.Renew(ctx, files, say)
				if err != nil {
					return err
				}
				say("renewed, valid until " + leaf.NotAfter.Format(time.RFC3339))
			}
			return nil
		},
	}
	where.register(cmd.Flags())
	cmd.Flags().DurationVar(&timeout, "timeout", 2*time.Minute, "how long to wait")
	return cmd
}

// keptNow leaves out the certificates that no agent keeps, unless that is all of them.
func keptNow(all []store.Config) []store.Config {
	if !slices.ContainsFunc(all, control.Running) {
		return all
	}
	return slices.DeleteFunc(all, func(files store.Config) bool { return !control.Running(files) })
}
