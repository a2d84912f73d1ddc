package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/pemfile"
)

func newFleetCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fleet",
		Short: "See and renew the certificates of all nodes",
		Example: `  certrotor fleet status
  certrotor fleet renew --all --unless-issued-by new-ca.crt`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newFleetStatusCommand(a), newFleetRenewCommand(a))
	return cmd
}

// fleetFlags pick a cluster and some of its Nodes.
type fleetFlags struct {
	operator operatorFlags
	selector string
}

func (f *fleetFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	f.operator.register(flags)
	flags.StringVarP(&f.selector, "selector", "l", "", "take only the Nodes that match this label `selector`")
}

// list returns after the first list, whose error [fleet.View.Err] has. With follow, the View stays current until stop is called.
func (f *fleetFlags) list(ctx context.Context, log *slog.Logger, follow bool) (view *fleet.View, stop func(), err error) {
	if view, err = f.view(); err != nil {
		return nil, nil, err
	}
	unlisted, listed := context.WithCancel(ctx)
	defer listed()
	stop = background(ctx, log, func(ctx context.Context) error {
		view.Follow(ctx, func() bool { listed(); return follow })
		return nil
	})
	<-unlisted.Done()
	return view, stop, nil
}

func (f *fleetFlags) view() (*fleet.View, error) {
	config, err := f.operator.restConfig()
	if err != nil {
		return nil, err
	}
	return fleet.NewView(config, f.selector)
}

func (f *fleetFlags) noNodes() error {
	if f.selector == "" {
		return errors.New("the cluster has no Node")
	}
	return fmt.Errorf("no Node matches the selector %q", f.selector)
}

// readCAs reads the file of a flag, if that is given. An empty name is an error, since an unset variable must not open a gate.
func readCAs(flags *pflag.FlagSet, name string) (fleet.CAs, error) {
	if !flags.Changed(name) {
		return nil, nil
	}
	path := flags.Lookup(name).Value.String()
	data, err := pemfile.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("--%s: %w", name, err)
	}
	contents, err := pemfile.ParseBundle(data)
	if err := cmp.Or(err, contents.LeftOut); err != nil {
		return nil, fmt.Errorf("--%s %s: %w", name, path, err)
	}
	// Old roots of version 1 do not say that they are CAs.
	if i := slices.IndexFunc(contents.Certificates, func(c *x509.Certificate) bool { return c.Version > 1 && !c.IsCA }); i >= 0 {
		return nil, fmt.Errorf("--%s %s: %s is not a CA", name, path, contents.Certificates[i].Subject)
	}
	return contents.Certificates, nil
}
