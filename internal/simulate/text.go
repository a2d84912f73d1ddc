package simulate

import (
	"bytes"
	"fmt"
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
