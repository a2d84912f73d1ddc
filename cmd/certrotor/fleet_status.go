package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/certrotor/certrotor/internal/fleet"
	"github.com/certrotor/certrotor/internal/wallclock"
)

type fleetStatusCommand struct {
	fleetFlags
	monitor monitorFlags
	output  string
	probe   bool
	wait    time.Duration

	gates fleet.Gates
	log   *slog.Logger
}

func newFleetStatusCommand(a *app) *cobra.Command {
	var c fleetStatusCommand
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show every node's certificates, the worst first",
		Long: `Show every node's certificates, the worst first, from what agent --report writes.

The exit code is 0 if all is well, 1 if this command failed, 2 if a node needs
attention, and 3 if one lacks a valid certificate.

--trusts and --issued-by are gates. With one, the exit code is 0 exactly when every
selected node is known to comply. A node with no report does not.`,
		Example: `  certrotor fleet status -l pool=edge -o wide
  certrotor fleet status --trusts new-ca.crt --wait 10m
  certrotor fleet status --metrics-addr :8080`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			trusts, trustsErr := readCAs(cmd.Flags(), "trusts")
			issuers, issuersErr := readCAs(cmd.Flags(), "issued-by")
			c.gates, c.output, c.log = fleet.Gates{Trusts: trusts, IssuedBy: issuers}, strings.ToLower(c.output), a.log
			if err := cmp.Or(trustsErr, issuersErr, c.validate()); err != nil {
				return err
			}
			if c.monitor.addr != "" {
				return c.export(cmd.Context())
			}
			return c.run(cmd.Context(), cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	c.register(flags)
	flags.StringVarP(&c.output, "output", "o", "text", "text, wide or json")
	flags.String("trusts", "", "require that each node trusts every CA in this `file`")
	flags.String("issued-by", "", "require that each node's client and serving certificates are from a CA in this `file`")
	durationVar(flags, &c.wait, "wait", 0, "wait up to this long for the exit code to be 0")
	flags.BoolVar(&c.probe, "probe", false, "read the serving certificate of each node without a report, by a handshake with its kubelet")
	c.monitor.register(flags)
	return cmd
}

func (c *fleetStatusCommand) validate() error {
	switch {
	case !slices.Contains([]string{"text", "wide", "json"}, c.output):
		return fmt.Errorf("--output %q is unknown; use text, wide or json", c.output)
	case c.wait < 0:
		return errors.New("--wait is negative")
	case c.wait > 0 && c.monitor.addr != "":
		return errors.New("--metrics-addr runs until it is stopped; drop --wait")
	}
	return nil
}

func (c *fleetStatusCommand) run(ctx context.Context, out io.Writer) error {
	deadline := time.Now().Add(c.wait)
	view, stop, err := c.list(ctx, c.log, c.wait > 0)
	if err != nil {
		return err
	}
	defer stop()
	if c.wait > 0 {
		c.await(ctx, view, deadline)
	}
	if view.Err() == nil {
		c.investigate(ctx, view)
	}
	findings, err := c.judge(view)
	if ctx.Err() != nil {
		return errInterrupted
	} else if err != nil {
		return err
	}
	if c.output == "json" {
		err = printJSON(out, "nodes", findings)
	} else {
		_, err = io.WriteString(out, renderFleet(findings, c.gates.Any(), c.output == "wide", time.Now()))
	}
	if code := c.exitCode(findings); err == nil && code != 0 {
		return code
	}
	return err
}

var errInterrupted = errors.New("interrupted")

// await outlasts an API server that restarts, as one does in a rollover.
func (c *fleetStatusCommand) await(ctx context.Context, view *fleet.View, deadline time.Time) {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	// Without a gate, a probe or a request can decide the exit code.
	if !c.gates.Any() {
		defer background(ctx, c.log, c.keepInvestigating(view, 10*time.Second))()
	}
	for ctx.Err() == nil {
		if findings, err := c.judge(view); err == nil && c.exitCode(findings) == 0 {
			return
		}
		wallclock.Sleep(ctx, 200*time.Millisecond)
	}
}

// investigate adds what the reports lack. They stand without it, so a failure is a warning.
func (c *fleetStatusCommand) investigate(ctx context.Context, view *fleet.View) {
	err := view.ReadRequests(ctx)
	if c.probe {
		err = errors.Join(err, view.Probe(ctx))
	}
	if err != nil && ctx.Err() == nil {
		c.log.Warn("going by the reports alone", "error", err)
	}
}

func (c *fleetStatusCommand) keepInvestigating(view *fleet.View, period time.Duration) task {
	return func(ctx context.Context) error {
		for ctx.Err() == nil {
			pause := time.Second
			if view.Err() == nil {
				c.investigate(ctx, view)
				pause = period
			}
			wallclock.Sleep(ctx, pause)
		}
		return nil
	}
}

func (c *fleetStatusCommand) judge(view *fleet.View) ([]fleet.Finding, error) {
	nodes, err := view.Nodes()
	if err == nil && len(nodes) == 0 {
		err = c.noNodes()
	}
	return fleet.Judge(nodes, c.gates, time.Now()), err
}

func (c *fleetStatusCommand) exitCode(findings []fleet.Finding) (code exitCode) {
	for _, f := range findings {
		fails := len(f.Unmet) > 0 || !c.gates.Any() && f.State != fleet.Healthy
		if fails && f.Invalid {
			return 3
		} else if fails {
			code = 2
		}
	}
	return code
}
