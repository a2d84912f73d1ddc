// Package simulate predicts the signing requests of nodes that join together. It
// takes every deadline and back-off from package jitter, as a manager does.
package simulate

import (
	"fmt"
	"time"

	"github.com/certrotor/certrotor/jitter"
)

// Day is 24 hours.
const Day = 24 * time.Hour

// These limits keep a simulation to seconds.
const (
	maxNodes       = 100_000
	maxGenerations = 100
	maxSpan        = 100 * 366 * Day
	maxOutage      = 366 * Day
	// minLifetime is the API's floor for expirationSeconds.
	minLifetime = 10 * time.Minute
)

// A Scenario is a fleet and what happens to it. Times count from the moment at
// which every node gets its first certificate.
type Scenario struct {
	Nodes    int
	Lifetime time.Duration
	Window   jitter.Window
	// Generations is how often each node rotates.
	Generations int
	// RestartAt, unless zero, is when every node restarts.
	RestartAt time.Duration
	// The API is down from OutageAt, for OutageFor.
	OutageAt, OutageFor time.Duration
	// Seed picks the certificates and the random part of each back-off.
	Seed uint64
}

func (s Scenario) validate() error {
	span := s.Lifetime * time.Duration(s.Generations)
	switch {
	case s.Nodes < 1 || s.Nodes > maxNodes:
		return fmt.Errorf("--nodes is %d; give 1 to %d", s.Nodes, maxNodes)
	case s.Generations < 1 || s.Generations > maxGenerations:
		return fmt.Errorf("--generations is %d; give 1 to %d", s.Generations, maxGenerations)
	case s.Lifetime < minLifetime:
		return fmt.Errorf("--lifetime is %s; no request can ask for less than %s", FormatDuration(s.Lifetime), FormatDuration(minLifetime))
	case s.Lifetime > maxSpan/time.Duration(s.Generations):
		return fmt.Errorf("--lifetime times --generations is over %s; lower one of them", FormatDuration(maxSpan))
	case s.Window == jitter.Window{}:
		return fmt.Errorf("--threshold is 0; give the share of the lifetime that is left at a rotation, such as %v", jitter.DefaultWindow().Threshold)
	case s.RestartAt < 0 || s.RestartAt > span:
		return outsideSpan("--restart-at", span)
	case s.OutageAt < 0 || s.OutageAt > span:
		return outsideSpan("--outage-at", span)
	case s.OutageFor < 0 || s.OutageFor > maxOutage:
		return fmt.Errorf("--outage-for is %s; give 0 to %s", FormatDuration(s.OutageFor), FormatDuration(maxOutage))
	}
	return s.Window.Validate()
}

func outsideSpan(flag string, span time.Duration) error {
	return fmt.Errorf("%s is outside the simulation; give 0 to %s, or raise --generations", flag, FormatDuration(span))
}

func (s Scenario) outageEnd() time.Duration { return s.OutageAt + s.OutageFor }

func (s Scenario) isDown(at time.Duration) bool { return s.OutageAt <= at && at < s.outageEnd() }
