package simulate_test

import (
	"encoding/json"
	"encoding/xml"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"

	"github.com/certrotor/certrotor/cmd/certrotor/internal/simulate"
	"github.com/certrotor/certrotor/jitter"
)

// lockstep has all nodes due at hour 5, and an outage that holds them until hour 6.
func lockstep() simulate.Scenario {
	return simulate.Scenario{
		Nodes: 1000, Lifetime: 10 * time.Hour, Window: jitter.Window{Threshold: 0.5}, Generations: 2,
		OutageAt: 4 * time.Hour, OutageFor: 2 * time.Hour, RestartAt: 8 * time.Hour,
	}
}

func TestJSON(t *testing.T) {
	result := run(lockstep())
	var got struct {
		Scenario                                                   map[string]float64
		Generations                                                []map[string]float64
		Requests, BusiestHour, BusiestMinute, FailedTries, Expired int
		RequestsPerHour, FailedTriesPerHour                        []int
	}
	if err := json.Unmarshal(result.JSON(), &got); err != nil {
		t.Fatal(err)
	}
	want := got
	want.Scenario = map[string]float64{
		"nodes": 1000, "lifetimeHours": 10, "threshold": 0.5, "spread": 0, "generations": 2,
		"restartAtHour": 8, "outageAtHour": 4, "outageHours": 2, "seed": 0,
	}
	want.Generations = nil
	for _, g := range result.Generations {
		want.Generations = append(want.Generations, map[string]float64{
			"firstAtHour": g.First.Hours(), "lastAtHour": g.Last.Hours(), "meanPerHour": 1000, "busiestHour": 1000,
		})
	}
	want.Requests, want.BusiestHour, want.BusiestMinute, want.FailedTries, want.Expired = 2000, 1000, 1000, result.FailedTries[5], 0
	want.RequestsPerHour, want.FailedTriesPerHour = []int{6: 1000, 11: 1000}, []int{5: result.FailedTries[5], 11: 0}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestTextPutsBarsAndEventsAtTheirHours(t *testing.T) {
	text := string(run(lockstep()).Text())
	for _, want := range []string{`
1,000 ┤                              █████                    █████
`, `
    0 └┬─────────┬─────────┬─────────┬─────────┬─────────┬─────────┬
       0h        2h        4h        6h        8h        10h       12h
                    outage ^^^^^^^^^^
                                       restart ^
`, "Failed tries per hour", "hour 6.0 to 6.0", "0 certificates expire"} {
		if !strings.Contains(text, want) {
			t.Errorf("no %s in:\n%s", want, text)
		}
	}
}

func TestEveryScenarioCanBeDrawn(t *testing.T) {
	for seed := range uint64(200) {
		s := randomScenario(seed)
		result := run(s)
		for line := range strings.Lines(string(result.Text())) {
			if strings.ContainsAny(line, "┤│└^") && utf8.RuneCountInString(line) > 80 || strings.Contains(line, "%!") {
				t.Errorf("%+v: the line %q", s, line)
			}
		}
		var picture struct {
			Height float64 `xml:"height,attr"`
			Paths  []struct {
				Steps string `xml:"d,attr"`
			} `xml:"path"`
		}
		if err := xml.Unmarshal(result.SVG(), &picture); err != nil || len(picture.Paths) != 2+2*min(1, slices.Max(result.FailedTries)) {
			t.Fatalf("%+v: %d areas, and the error %v", s, len(picture.Paths), err)
		}
		for _, path := range picture.Paths {
			for _, step := range strings.Split(path.Steps, "V")[1:] {
				y, err := strconv.ParseFloat(step[:strings.IndexAny(step, "HZ")], 64)
				if err != nil || math.IsNaN(y) || y < 0 || y > picture.Height {
					t.Fatalf("%+v: the step %q leaves the picture", s, step)
				}
			}
		}
		if !json.Valid(result.JSON()) {
			t.Errorf("%+v: the JSON is %s", s, result.JSON())
		}
	}
}
