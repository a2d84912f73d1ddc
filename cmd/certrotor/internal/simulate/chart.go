package simulate

import (
	"bytes"
	"fmt"
	"slices"
	"time"
)

// A chart is a count for each hour, laid out for drawing in any medium.
type chart struct {
	title   string
	columns []column
	// hoursEach is the width of a column.
	hoursEach int
	// top is an even, round number that no column exceeds.
	top   int
	ticks []tick
}

type column struct{ mean, peak float64 }

type tick struct {
	hour  int
	label string
}

// charts has the failed tries apart, since they can outnumber the requests a thousandfold.
func (r *Result) charts(maxColumns int) []chart {
	charts := []chart{newChart("Signing requests per hour", r.Requests, r.peaks, maxColumns)}
	if slices.Max(r.FailedTries) > 0 {
		charts = append(charts, newChart("Failed tries per hour", r.FailedTries, r.FailedTries, maxColumns))
	}
	return charts
}

func newChart(title string, hours, peaks []int, maxColumns int) chart {
	c := chart{title: title, hoursEach: roundHours(len(hours), maxColumns), top: 2 * roundUp((slices.Max(peaks)+1)/2)}
	for from := 0; from < len(hours); from += c.hoursEach {
		to := min(from+c.hoursEach, len(hours))
		c.columns = append(c.columns, column{float64(sum(hours[from:to])) / float64(c.hoursEach), float64(slices.Max(peaks[from:to]))})
	}
	const maxTicks = 10
	step := roundHours(len(hours), maxTicks)
	for hour := 0; hour <= c.hours(); hour += step {
		label := fmt.Sprint(hour, "h")
		if step%24 == 0 {
			label = fmt.Sprint(hour/24, "d")
		}
		c.ticks = append(c.ticks, tick{hour, label})
	}
	return c
}

func (c chart) columnWidth() string { return FormatDuration(time.Duration(c.hoursEach) * time.Hour) }

func (c chart) hours() int { return len(c.columns) * c.hoursEach }

// roundHours returns a round length that cuts hours into that many parts at most.
func roundHours(hours, parts int) int {
	least := (hours + parts - 1) / parts
	for _, length := range []int{1, 2, 3, 4, 6, 8, 12} {
		if length >= least {
			return length
		}
	}
	return 24 * roundUp((least+23)/24)
}

// roundUp returns the least round number that is n or more.
func roundUp(n int) int {
	for scale := 1; ; scale *= 10 {
		for _, tenths := range []int{10, 15, 20, 30, 40, 50, 60, 80} {
			if round := tenths * scale / 10; round >= n {
				return round
			}
		}
	}
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

const (
	svgWidth    = 880
	svgMargin   = 24
	svgLine     = 20
	svgColumns  = 360
	plotLeft    = 96
	plotWidth   = svgWidth - plotLeft - 2*svgMargin
	plotHeight  = 200
	meanColour  = "#1f5fa8"
	peakColour  = "#a9c8ec"
	eventColour = "#b3401d"
)

// SVG draws the Result on its own white ground, so that it reads on a dark page
// too. All its text is made here, from numbers, and needs no escaping.
func (r *Result) SVG() []byte {
	var body canvas
	y := svgMargin + 12
	body.text(svgMargin, y, `font-size="16" font-weight="bold"`, r.Scenario.headline())
	for _, c := range r.charts(svgColumns) {
		svgChart{c, &body, y + 56}.draw(r.Scenario)
		y += 56 + plotHeight + svgLine
	}
	first := r.Generations[0]
	y += svgLine / 2
	for _, line := range append([]string{fmt.Sprintf("The first rotations fall from %s, at %s an hour.", r.Scenario.period(first), first.rate())}, r.findings()...) {
		y += svgLine
		body.text(svgMargin, y, "", line)
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" `+
		`font-family="sans-serif" font-size="13" fill="#24292f">
<title>Signing requests per hour: %s</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, svgWidth, y+svgMargin, r.Scenario.headline(), &body.markup)
}

type canvas struct{ markup bytes.Buffer }

func (c *canvas) printf(format string, values ...any) { fmt.Fprintf(&c.markup, format, values...) }

func (c *canvas) text(x float64, y int, attributes, text string) {
	if attributes != "" {
		attributes = " " + attributes
	}
	c.printf(`<text x="%.1f" y="%d"%s>%s</text>`+"\n", x, y, attributes, text)
}

func (c *canvas) box(x float64, y int, width float64, height int, colour string) {
	c.printf(`<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`+"\n", x, y, width, height, colour)
}

type svgChart struct {
	chart
	*canvas
	// y is the upper edge of the plot.
	y int
}

func (c svgChart) x(hours float64) float64 { return plotLeft + plotWidth*hours/float64(c.hours()) }

func (c svgChart) draw(s Scenario) {
	const grid = "#d0d7de"
	c.text(svgMargin, c.y-24, `font-weight="bold"`, c.title)
	c.legend(svgWidth-300, meanColour, "mean of "+c.columnWidth())
	c.legend(svgWidth-160, peakColour, "busiest hour")
	if s.OutageFor > 0 {
		from := c.x(s.OutageAt.Hours())
		c.box(from, c.y, max(1, c.x(s.outageEnd().Hours())-from), plotHeight, "#f8ddd2")
	}
	for half := range 3 {
		y := c.y + plotHeight - half*plotHeight/2
		c.box(plotLeft, y, plotWidth, 1, grid)
		c.text(plotLeft-8, y+5, `text-anchor="end"`, thousands(half*c.top/2))
	}
	for _, tick := range c.ticks {
		c.box(c.x(float64(tick.hour)), c.y+plotHeight, 1, 5, grid)
		c.text(c.x(float64(tick.hour)), c.y+plotHeight+svgLine, `text-anchor="middle"`, tick.label)
	}
	c.area(peakColour, func(column column) float64 { return column.peak })
	c.area(meanColour, func(column column) float64 { return column.mean })
	const eventLabel = `text-anchor="end" fill="` + eventColour + `"`
	if s.OutageFor > 0 {
		c.text(c.x(s.OutageAt.Hours())-4, c.y+16, eventLabel, "outage")
	}
	if s.RestartAt > 0 {
		c.box(c.x(s.RestartAt.Hours()), c.y-16, 1, plotHeight+16, eventColour)
		c.text(c.x(s.RestartAt.Hours())-4, c.y-6, eventLabel, "restart")
	}
}

func (c svgChart) legend(x float64, colour, label string) {
	c.box(x, c.y-34, 10, 10, colour)
	c.text(x+16, c.y-24, "", label)
}

// area draws the columns as one outline, with a step wherever the height changes.
func (c svgChart) area(colour string, height func(column) float64) {
	base, last := c.y+plotHeight, 0.0
	c.printf(`<path fill="%s" d="M%d %d`, colour, plotLeft, base)
	for i, column := range c.columns {
		if value := height(column); value != last {
			c.printf("H%.1fV%.1f", c.x(float64(i*c.hoursEach)), float64(base)-plotHeight*value/float64(c.top))
			last = value
		}
	}
	c.printf(`H%dV%dZ"/>`+"\n", plotLeft+plotWidth, base)
}
