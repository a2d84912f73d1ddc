package simulate

import (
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
