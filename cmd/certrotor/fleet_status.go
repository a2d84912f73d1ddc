package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/certrotor/certrotor/internal/cluster/fleet"
	"github.com/certrotor/certrotor/internal/wallclock"
)

type fleetStatusCommand struct {
	fleetFlags
	monitor monitorFlags
	output  string
	probe   bool
	wait    time.Duration

	gates   fleet.Gates
	log     *slog.Logger
	cluster atomic.Pointer[[]fleet.ClusterCertificate]
}

func newFleetStatusCommand(a *app) *cobra.Command {
	var c fleetStatusCommand
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show every node's certificates, the worst first",
		Long: `Show every node's certificates, the worst first, from what agent --report writes.
With --probe it needs no agent. It also shows the cluster's CAs, the API server's
certificate, and the caBundles that are about to end.

The exit code is 0 if all is well, 1 if this command failed, 2 if something needs
attention, and 3 if a node lacks a valid certificate.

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
	flags.BoolVar(&c.probe, "probe", false, "check the certificate that each kubelet and API server serves, by a handshake")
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
	view, stop, err := c.list(ctx, c.log, c.wait > 0, time.Now().Add(cmp.Or(c.wait/2, busyPatience)))
	if err != nil {
		return err
	}
	defer stop()
	if c.wait > 0 {
		c.await(ctx, view, deadline)
	} else if view.Err() == nil {
		c.runProbes(ctx, view)
		c.readCSRs(ctx, view)
		c.readCluster(ctx, view)
	}
	findings, err := c.judge(view)
	if ctx.Err() != nil {
		return errInterrupted
	} else if err != nil {
		return err
	}
	if c.output == "json" {
		err = encodeJSON(out, struct {
			Nodes   []fleet.Finding            `json:"nodes"`
			Cluster []fleet.ClusterCertificate `json:"cluster,omitempty"`
		}{findings, c.clusterCertificates()})
	} else {
		_, err = io.WriteString(out, renderFleet(findings, c.gates.Any(), c.output == "wide", time.Now())+c.renderCluster(findings))
	}
	if code := c.exitCode(findings); err == nil && code != 0 {
		return code
	}
	return err
}

var errInterrupted = errors.New("interrupted")

const (
	// While it waits, the command looks up CSRs and probes at this period, and judges at most once in each judgePause.
	waitingPeriod, judgePause = 10 * time.Second, 200 * time.Millisecond
	// lastLookTime is how long after --wait the command may look up why nodes are stuck.
	lastLookTime = time.Second
)

// await outlasts an API server that restarts, as one does in a rollover.
func (c *fleetStatusCommand) await(ctx context.Context, view *fleet.View, deadline time.Time) {
	waiting, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	var nextLook time.Time
	for first := true; first || wallclock.Sleep(waiting, judgePause); first = false {
		changed := view.Changed()
		if view.Err() == nil && !time.Now().Before(nextLook) {
			c.runProbes(waiting, view)
			// With a gate, no CSR decides the exit code.
			if !c.gates.Any() {
				c.readCSRs(waiting, view)
				c.readCluster(waiting, view)
			}
			nextLook = time.Now().Add(waitingPeriod)
		}
		if findings, err := c.judge(view); err == nil && c.exitCode(findings) == 0 {
			return
		}
		select {
		case <-waiting.Done():
		case <-changed:
		case <-time.After(time.Until(nextLook)):
		}
	}
	c.runProbes(waiting, view) // It sends nothing now, but a node that was never probed must not pass.
	ctx, cancel = context.WithTimeout(ctx, lastLookTime)
	defer cancel()
	if view.Err() == nil {
		c.readCSRs(ctx, view)
	}
}

func (c *fleetStatusCommand) runProbes(ctx context.Context, view *fleet.View) {
	if c.probe {
		view.Probe(ctx, slices.Concat(c.gates.Trusts, c.gates.IssuedBy))
	}
}

// readCSRs adds what the reports lack. They stand without it, so a failure is a warning.
func (c *fleetStatusCommand) readCSRs(ctx context.Context, view *fleet.View) {
	if err := view.ReadCSRs(ctx); err != nil && ctx.Err() == nil {
		c.log.Warn("going by the reports alone", "error", err)
	}
}

// readCluster is left out where the command is about some nodes only. A reading that is cut short replaces no other.
func (c *fleetStatusCommand) readCluster(ctx context.Context, view *fleet.View) {
	if c.gates.Any() || c.selector != "" {
		return
	}
	if found := view.Cluster(ctx, c.probe); ctx.Err() == nil || c.cluster.Load() == nil {
		c.cluster.Store(&found)
	}
}

func (c *fleetStatusCommand) clusterCertificates() []fleet.ClusterCertificate {
	return *cmp.Or(c.cluster.Load(), new([]fleet.ClusterCertificate))
}

func (c *fleetStatusCommand) renderCluster(findings []fleet.Finding) string {
	if c.cluster.Load() == nil {
		return ""
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "\nKIND\tNAME\tEXPIRES\tWHY")
	for _, cert := range c.clusterCertificates() {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", cert.Kind, cert.Name, relative(cert.NotAfter, time.Now()), cmp.Or(cert.Problem, "-"))
	}
	_ = table.Flush()
	switch unverified := fleet.UnverifiedKubelets(findings); {
	case !c.probe || !slices.ContainsFunc(findings, fleet.Finding.HasKubelet):
	case unverified == 0:
		text.WriteString("\nEvery kubelet verifies under the cluster's CA, so it is safe to set the API server's --kubelet-certificate-authority.\n")
	default:
		fmt.Fprintf(&text, "\nWith the API server's --kubelet-certificate-authority, kubectl logs would fail on %s.\n", countNodes(unverified))
	}
	return text.String()
}

func (c *fleetStatusCommand) judge(view *fleet.View) ([]fleet.Finding, error) {
	nodes, err := view.Nodes()
	if err == nil && len(nodes) == 0 {
		err = c.noNodes()
	}
	return fleet.Judge(nodes, c.gates, time.Now()), err
}

func (c *fleetStatusCommand) exitCode(findings []fleet.Finding) (code exitCode) {
	if slices.ContainsFunc(c.clusterCertificates(), fleet.ClusterCertificate.NeedsAttention) {
		code = 2
	}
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

const (
	plotWidth = 60
	// tableRows does not limit the nodes that fail a gate.
	tableRows = 20
)

func renderFleet(findings []fleet.Finding, gated, wide bool, now time.Time) string {
	return fleetSummary(findings, gated, now) + "\n\n" + fleetPlot(findings, now) + fleetTable(findings, wide, now)
}

func countNodes(n int) string {
	if n == 1 {
		return "1 node"
	}
	return fmt.Sprint(n, " nodes")
}

func fleetSummary(findings []fleet.Finding, gated bool, now time.Time) string {
	tally := fleet.Count(findings)
	var states []string
	for _, state := range fleet.States() {
		if tally.States[state] > 0 {
			states = append(states, fmt.Sprint(tally.States[state], " ", state))
		}
	}
	text := fmt.Sprintf("%s: %s.", countNodes(len(findings)), strings.Join(states, ", "))
	if _, expiries := comingDates(findings, now); len(expiries) > 0 {
		text += fmt.Sprintf(" The next expiry is in %s.", duration.HumanDuration(slices.Min(expiries)))
	}
	if gated {
		text += fmt.Sprintf(" %d of %d comply.", len(findings)-tally.Unmet, len(findings))
	}
	return text
}

// comingDates returns the time to each certificate's deadline and expiry, unless that has passed.
func comingDates(findings []fleet.Finding, now time.Time) (deadlines, expiries []time.Duration) {
	for _, f := range findings {
		for _, c := range f.Certificates() {
			if c.RotateAt.After(now) {
				deadlines = append(deadlines, c.RotateAt.Sub(now))
			}
			if c.NotAfter.After(now) {
				expiries = append(expiries, c.NotAfter.Sub(now))
			}
		}
	}
	return deadlines, expiries
}

// fleetPlot draws how many deadlines and expiries fall in each slice of time, from now to the last of them.
func fleetPlot(findings []fleet.Finding, now time.Time) string {
	deadlines, expiries := comingDates(findings, now)
	if len(expiries) == 0 {
		return ""
	}
	span, bars := slices.Max(slices.Concat(deadlines, expiries)), []rune("·▁▂▃▄▅▆▇█")
	row := func(label string, dates []time.Duration) string {
		counts := make([]int, plotWidth)
		for _, date := range dates {
			counts[date/(span/plotWidth+1)]++
		}
		line, peak := "", slices.Max(counts)
		for _, count := range counts {
			line += string(bars[int(math.Ceil(float64(count*(len(bars)-1))/float64(max(peak, 1))))])
		}
		return fmt.Sprintf("%-10s %s  peak %d\n", label, line, peak)
	}
	axis := fmt.Sprintf("%-10s %-*s%-*s%*s\n\n", "", plotWidth/2, "now", plotWidth/4, duration.HumanDuration(span/2), plotWidth/4, duration.HumanDuration(span))
	return row("Deadlines", deadlines) + row("Expiries", expiries) + axis
}

func fleetTable(findings []fleet.Finding, wide bool, now time.Time) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		if !wide {
			cells = slices.Delete(cells, 4, 6)
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	row("NODE", "STATE", "DEADLINE", "EXPIRES", "ISSUED BY", "TRUSTS", "WHY")
	var hidden int
	for i, f := range findings {
		if !wide && i >= tableRows && len(f.Unmet) == 0 {
			hidden++
			continue
		}
		row(oneLine(f.Name), string(f.State), relative(f.RotateAt, now), relative(f.NotAfter, now),
			cmp.Or(strings.Join(f.Issuers(), ","), "-"), cmp.Or(strings.Join(f.Trusted(), ","), "-"), cmp.Or(strings.Join(slices.Concat(f.Unmet, f.Why), "; "), "-"))
	}
	_ = table.Flush()
	if hidden > 0 {
		fmt.Fprintf(&text, "and %d more; -o wide shows all\n", hidden)
	}
	return text.String()
}

func relative(at, now time.Time) string {
	switch {
	case at.IsZero():
		return "-"
	case at.After(now):
		return "in " + duration.HumanDuration(at.Sub(now))
	}
	return duration.HumanDuration(now.Sub(at)) + " ago"
}
