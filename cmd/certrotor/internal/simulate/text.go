package simulate

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
)

const (
	textColumns = 64
	textRows    = 10
)

// Text draws the Result for a terminal of 80 columns.
func (r *Result) Text() []byte {
	var out bytes.Buffer
	fmt.Fprintln(&out, r.Scenario.headline())
	for _, c := range r.charts(textColumns) {
		textChart{c, textColumns / len(c.columns), len(thousands(c.top))}.draw(&out, r.Scenario)
	}
	const row = "%10v  %-26s %9s %13s\n"
	fmt.Fprintf(&out, "\n"+row, "Generation", "Rotations", "Per hour", "Busiest hour")
	for i, g := range r.Generations {
		fmt.Fprintf(&out, row, i+1, r.Scenario.period(g), g.rate(), thousands(g.BusiestHour))
	}
	fmt.Fprintf(&out, "\n%s\n", strings.Join(r.findings(), "\n"))
	return out.Bytes()
}

type textChart struct {
	chart
	// cellsEach is the width of a column, and margin that of the scale.
	cellsEach, margin int
}

func (c textChart) draw(out *bytes.Buffer, s Scenario) {
	line := func(scale, rest string) {
		fmt.Fprintln(out, strings.TrimRight(fmt.Sprintf("%*s %s", c.margin, scale, rest), " "))
	}
	fmt.Fprintf(out, "\n%s (█ mean of %s, ░ busiest hour)\n", c.title, c.columnWidth())
	for row := textRows; row > 0; row-- {
		scale, cells := "", "│"
		if row%(textRows/2) == 0 {
			scale, cells = thousands(c.top*row/textRows), "┤"
		}
		for _, column := range c.columns {
			cells += strings.Repeat(c.glyph(column, row), c.cellsEach)
		}
		line(scale, cells)
	}
	axis, labels := []rune(strings.Repeat("─", len(c.columns)*c.cellsEach+1)), ""
	for _, tick := range c.ticks {
		if at := c.cell(time.Duration(tick.hour) * time.Hour); at >= len(labels) {
			axis[at] = '┬'
			labels = fmt.Sprintf("%-*s%s ", at, labels, tick.label)
		}
	}
	line("0", "└"+string(axis))
	line("", " "+labels)
	if s.OutageFor > 0 {
		line("", " "+c.mark(s.OutageAt, s.outageEnd()-1, "outage"))
	}
	if s.RestartAt > 0 {
		line("", " "+c.mark(s.RestartAt, s.RestartAt, "restart"))
	}
}

// glyph counts rows from 1, at the bottom.
func (c textChart) glyph(column column, row int) string {
	switch middle := (float64(row) - 0.5) * float64(c.top) / textRows; {
	case column.mean >= middle:
		return "█"
	case column.peak >= middle:
		return "░"
	case column.peak > 0 && row == 1:
		return "▁"
	}
	return " "
}

func (c textChart) cell(at time.Duration) int {
	return int(at.Hours() * float64(c.cellsEach) / float64(c.hoursEach))
}

// mark points at a period, with its name on the side that has room.
func (c textChart) mark(from, to time.Duration, name string) string {
	pointer := strings.Repeat("^", max(1, c.cell(to)-c.cell(from)+1))
	if c.cell(from) > len(name) {
		return fmt.Sprintf("%*s%s", c.cell(from), name+" ", pointer)
	}
	return strings.Repeat(" ", c.cell(from)) + pointer + " " + name
}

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

// The JSON form gives every time in hours.
type jsonResult struct {
	Scenario           jsonScenario     `json:"scenario"`
	Generations        []jsonGeneration `json:"generations"`
	Requests           int              `json:"requests"`
	BusiestHour        int              `json:"busiestHour"`
	BusiestMinute      int              `json:"busiestMinute"`
	FailedTries        int              `json:"failedTries"`
	Expired            int              `json:"expired"`
	RequestsPerHour    []int            `json:"requestsPerHour"`
	FailedTriesPerHour []int            `json:"failedTriesPerHour"`
}

type jsonScenario struct {
	Nodes       int     `json:"nodes"`
	Lifetime    float64 `json:"lifetimeHours"`
	Threshold   float64 `json:"threshold"`
	Spread      float64 `json:"spread"`
	Generations int     `json:"generations"`
	RestartAt   float64 `json:"restartAtHour"`
	OutageAt    float64 `json:"outageAtHour"`
	OutageFor   float64 `json:"outageHours"`
	Seed        uint64  `json:"seed"`
}

type jsonGeneration struct {
	First       float64 `json:"firstAtHour"`
	Last        float64 `json:"lastAtHour"`
	PerHour     float64 `json:"meanPerHour"`
	BusiestHour int     `json:"busiestHour"`
}

// JSON returns the Result as one line.
func (r *Result) JSON() []byte {
	s := r.Scenario
	out := jsonResult{
		Scenario: jsonScenario{
			s.Nodes, s.Lifetime.Hours(), s.Window.Threshold, s.Window.Spread, s.Generations,
			s.RestartAt.Hours(), s.OutageAt.Hours(), s.OutageFor.Hours(), s.Seed,
		},
		Requests: sum(r.Requests), BusiestHour: r.BusiestHour, BusiestMinute: r.BusiestMinute,
		FailedTries: sum(r.FailedTries), Expired: r.Expired, RequestsPerHour: r.Requests, FailedTriesPerHour: r.FailedTries,
	}
	for _, g := range r.Generations {
		out.Generations = append(out.Generations, jsonGeneration{g.First.Hours(), g.Last.Hours(), g.PerHour, g.BusiestHour})
	}
	// Only a NaN or an infinity could fail, and no valid Scenario has one.
	data, _ := json.Marshal(out)
	return append(data, '\n')
}
