package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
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

// busyPatience is how long a command waits for a server that turns its list away.
const busyPatience = 2 * time.Minute

// list returns after the first list, whose error [fleet.View.Err] has. Until giveUp, it waits for a busy server.
// With follow, the View stays current until stop is called.
func (f *fleetFlags) list(ctx context.Context, log *slog.Logger, follow bool, giveUp time.Time) (view *fleet.View, stop func(), err error) {
	if view, err = fleet.NewView(f.operator.restConfig, f.selector); err != nil {
		return nil, nil, err
	}
	unlisted, listed := context.WithCancel(ctx)
	defer listed()
	stop = background(ctx, log, func(ctx context.Context) error {
		view.Follow(ctx, func() bool {
			if retry.IsBusy(view.Err()) && time.Now().Before(giveUp) && unlisted.Err() == nil {
				return true
			}
			listed()
			return follow
		})
		return nil
	})
	<-unlisted.Done()
	return view, stop, nil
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

type fleetRenewCommand struct {
	fleetFlags
	names       []string
	all, dryRun bool
	limits      fleet.RolloutLimits
	unless      fleet.CAs
}

func newFleetRenewCommand(a *app) *cobra.Command {
	var c fleetRenewCommand
	cmd := &cobra.Command{
		Use:   "renew [NODE... | -l SELECTOR | --all]",
		Short: "Have agents replace their client and serving certificates",
		Long: `Have agents replace their client and serving certificates, through their Nodes.

It starts with one node and speeds up with each that succeeds. It stops early when
renewals fail or come from the wrong CA. Interrupt it at any time: the same command
carries on. An agent that is off renews when it returns.

The exit code is 0 if every node has renewed, 1 after a failure, and 2 if a node
has not confirmed.`,
		Example: `  certrotor fleet renew worker-1 worker-2
  certrotor fleet renew --all --unless-issued-by new-ca.crt --rate 20`,
		RunE: func(cmd *cobra.Command, names []string) (err error) {
			c.names = names
			c.unless, err = readCAs(cmd.Flags(), "unless-issued-by")
			if err := cmp.Or(err, c.validate()); err != nil {
				return err
			}
			return c.run(cmd.Context(), cmd.OutOrStdout(), a.log)
		},
	}
	flags := cmd.Flags()
	c.register(flags)
	flags.BoolVar(&c.all, "all", false, "take every Node")
	flags.String("unless-issued-by", "", "spare the certificates from a CA in this `file`, and expect the new ones from it")
	flags.Float64Var(&c.limits.Rate, "rate", 10, "ask at most this `number` of nodes a second")
	durationVar(flags, &c.limits.Timeout, "timeout", time.Minute, "how long each node may take")
	flags.BoolVar(&c.dryRun, "dry-run", false, "name the nodes that would be asked, and write nothing")
	return cmd
}

func (c *fleetRenewCommand) validate() error {
	ways := slices.DeleteFunc([]bool{len(c.names) > 0, strings.TrimSpace(c.selector) != "", c.all}, func(given bool) bool { return !given })
	switch {
	case len(ways) != 1:
		return errors.New("pick the nodes in one way: by name, with --selector, or with --all")
	case !(c.limits.Rate >= 0.001) || c.limits.Timeout <= 0:
		return errors.New("--rate must be at least 0.001, and --timeout above zero")
	}
	return nil
}

func (c *fleetRenewCommand) run(ctx context.Context, out io.Writer, log *slog.Logger) error {
	view, stop, err := c.list(ctx, log, !c.dryRun, time.Now().Add(busyPatience))
	if err != nil {
		return err
	}
	defer stop()
	nodes, err := c.pick(view)
	if err != nil {
		return err
	}
	plan, err := fleet.NewPlan(nodes, c.unless, time.Now())
	if err != nil {
		return err
	}
	say := sayTo(out)
	if plan.Resumed {
		say("Carrying on with an unfinished run.")
	}
	say("%s to renew, %d done already.", countNodes(len(plan.Nodes)), plan.Skipped)
	if c.dryRun {
		for _, name := range plan.Nodes {
			say("would renew %s", name)
		}
		return nil
	}
	done, counts := 0, map[fleet.Outcome]int{}
	left, err := view.Renew(ctx, plan, c.limits, func(r fleet.Result) {
		if counts[r.Outcome]++; r.Late {
			counts[fleet.Unconfirmed]--
			say("%s: renewed after all", r.Node)
			return
		}
		done++
		say("[%d/%d] %s", done, len(plan.Nodes), strings.TrimSuffix(fmt.Sprintf("%s: %s: %s", r.Node, r.Outcome, r.Why), ": "))
	})
	say("%d renewed, %d unconfirmed, %d failed, %d not asked.",
		counts[fleet.Renewed], counts[fleet.Unconfirmed], counts[fleet.Failed]+counts[fleet.WrongCA], len(left))
	if ctx.Err() != nil {
		return fmt.Errorf("%w; the same command carries on", errInterrupted)
	} else if errors.Is(err, fleet.ErrUnconfirmed) {
		return exitCode(2)
	}
	return err
}

func (c *fleetRenewCommand) pick(view *fleet.View) ([]fleet.Node, error) {
	nodes, err := view.Nodes()
	if err != nil || len(nodes) == 0 {
		return nil, cmp.Or(err, c.noNodes())
	}
	named := map[string]bool{}
	for _, name := range c.names {
		name = names.Node(strings.TrimPrefix(name, "node/"))
		if !slices.ContainsFunc(nodes, func(n fleet.Node) bool { return n.Name == name }) {
			return nil, fmt.Errorf("there is no Node %q", name)
		}
		named[name] = true
	}
	return slices.DeleteFunc(nodes, func(n fleet.Node) bool { return len(named) > 0 && !named[n.Name] }), nil
}
