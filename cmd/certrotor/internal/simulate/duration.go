package simulate

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
)

// ParseDuration is [time.ParseDuration] with days in front, as in 30d or 1d12h, and without a sign.
func ParseDuration(text string) (time.Duration, error) {
	days, rest, hasDays := strings.Cut(text, "d")
	if !hasDays {
		days, rest = "0", text
	} else if rest == "" {
		rest = "0"
	}
	asHours, daysErr := time.ParseDuration(days + "h")
	remainder, restErr := time.ParseDuration(rest)
	if daysErr != nil || restErr != nil || strings.Trim(days, "0123456789.") != "" || strings.ContainsAny(rest, "+-") ||
		asHours > (math.MaxInt64-remainder)/24 {
		return 0, errors.New("write a duration as 30d, 1d12h or 90m, below 292 years")
	}
	return 24*asHours + remainder, nil
}

// FormatDuration is the inverse of [ParseDuration].
func FormatDuration(d time.Duration) (text string) {
	if d <= 0 {
		return d.String()
	}
	for _, unit := range []struct {
		length time.Duration
		symbol string
	}{{Day, "d"}, {time.Hour, "h"}, {time.Minute, "m"}} {
		if d >= unit.length {
			text += fmt.Sprint(int64(d/unit.length), unit.symbol)
			d %= unit.length
		}
	}
	if d > 0 {
		text += d.String()
	}
	return text
}
