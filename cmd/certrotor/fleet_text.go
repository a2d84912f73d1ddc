package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/certrotor/certrotor/internal/fleet"
)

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
