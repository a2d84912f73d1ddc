package simulate

import (
	"fmt"
	"strconv"
	"time"
)

func (s Scenario) headline() string {
	middle := 100 * (1 - s.Window.Threshold)
	return fmt.Sprintf("%s, certificates of %s, due at %.4g%% to %.4g%% of their lifetime",
		count(s.Nodes, "node", "nodes"), FormatDuration(s.Lifetime), middle-100*s.Window.Spread, middle+100*s.Window.Spread)
}

// findings are the sentences under a chart.
func (r *Result) findings() []string {
	s := r.Scenario
	lines := []string{fmt.Sprintf("%s: %s in the busiest hour, %s in the busiest minute.",
		count(sum(r.Requests), "request", "requests"), thousands(r.BusiestHour), thousands(r.BusiestMinute))}
	if s.RestartAt > 0 {
		lines = append(lines, fmt.Sprintf("Every node restarts at %s, and that hour has %s.",
			FormatDuration(s.RestartAt), count(r.Requests[s.RestartAt/time.Hour], "request", "requests")))
	}
	if s.OutageFor > 0 {
		lines = append(lines, fmt.Sprintf("The API is down at %s for %s: %s, %s.", FormatDuration(s.OutageAt), FormatDuration(s.OutageFor),
			count(sum(r.FailedTries), "failed try", "failed tries"), count(r.Expired, "certificate expires", "certificates expire")))
	}
	return lines
}

// period gives a generation's start and end in the unit that suits the lifetime.
func (s Scenario) period(g Generation) string {
	unit, name := Day, "day"
	switch {
	case s.Lifetime < 3*time.Hour:
		unit, name = time.Minute, "minute"
	case s.Lifetime < 3*Day:
		unit, name = time.Hour, "hour"
	}
	return fmt.Sprintf("%s %.1f to %.1f", name, float64(g.First)/float64(unit), float64(g.Last)/float64(unit))
}

func (g Generation) rate() string {
	if g.PerHour < 10 {
		return fmt.Sprintf("%.2g", g.PerHour)
	}
	return thousands(int(g.PerHour + 0.5))
}

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return thousands(n) + " " + many
}

func thousands(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", thousands(n/1000), n%1000)
}
