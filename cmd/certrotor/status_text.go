package main

import (
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/certrotor/certrotor/internal/agent/inspect"
)

func renderFindings(findings []inspect.Finding, now time.Time) string {
	var blocks []string
	for _, finding := range findings {
		blocks = append(blocks, renderFinding(finding, now))
	}
	return strings.Join(blocks, "\n")
}

func renderFinding(f inspect.Finding, now time.Time) string {
	text := fmt.Sprintf("%s: %s\n", oneLine(f.Name), f.Health)
	row := func(label, value string) {
		if value != "" {
			text += fmt.Sprintf("  %-9s%s\n", label, oneLine(value))
		}
	}
	for _, problem := range f.Problems {
		row("Problem", problem)
	}
	row("Secret", f.Secret)
	if c := f.Certificate; c != nil {
		row("Subject", c.Subject)
		row("Names", strings.Join(c.Names, ", "))
		row("Issuer", c.Issuer)
		row("Key", c.Key)
		row("Starts", moment(c.NotBefore, now))
		row("Rotates", moment(c.RotateAt, now))
		row("Expires", moment(c.NotAfter, now))
		if !c.LeafNotAfter.IsZero() {
			row("Chain", "an intermediate CA expires first; the leaf itself lasts until "+moment(c.LeafNotAfter, now))
		}
		bar, today := lifetimeBar(c, now)
		text += fmt.Sprintf("  Lifetime [%s]  = window, R rotation\n%*s now\n", bar, len("  Lifetime [^")+today, "^")
	}
	if f.Pending != nil {
		row("Request", f.Pending.Request+", since "+moment(f.Pending.Since, now))
	}
	if f.Agent != nil && f.Agent.Running {
		row("Agent", "running; "+f.Agent.Summary)
	} else if f.Agent != nil {
		row("Agent", "not running; at "+f.Agent.Updated.Format(time.RFC3339)+" it said: "+f.Agent.Summary)
	}
	for _, d := range f.Diagnoses {
		row("Why", d.Detail)
		row("To do", d.Cure)
	}
	if f.Pending != nil && len(f.Diagnoses) == 0 {
		row("Hint", "pass --kubeconfig to ask the cluster about the request")
	}
	return text
}

func moment(at, now time.Time) string {
	if at.After(now) {
		return fmt.Sprintf("%s (in %s)", at.UTC().Format(time.RFC3339), duration.HumanDuration(at.Sub(now)))
	}
	return fmt.Sprintf("%s (%s ago)", at.UTC().Format(time.RFC3339), duration.HumanDuration(now.Sub(at)))
}

// lifetimeBar returns the bar, and now's column in it: -1 or its length if now is outside the lifetime.
func lifetimeBar(c *inspect.Certificate, now time.Time) (bar []byte, today int) {
	const width = 40
	column := func(at time.Time) int {
		span := max(1, c.NotAfter.UnixMilli()-c.NotBefore.UnixMilli())
		return int(min(max((at.UnixMilli()-c.NotBefore.UnixMilli())*width/span, 0), width-1))
	}
	bar = []byte(strings.Repeat("-", width))
	for i := column(c.WindowStart); i < column(c.WindowEnd); i++ {
		bar[i] = '='
	}
	bar[column(c.RotateAt)] = 'R'
	switch {
	case now.Before(c.NotBefore):
		return bar, -1
	case now.After(c.NotAfter):
		return bar, width
	}
	return bar, column(now)
}
