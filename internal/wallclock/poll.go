package wallclock

import "time"

// FilePoll is how often a writer looks whether its files are still there and whole.
const FilePoll = 5 * time.Second

// Ticker ticks at each period, until stop is called. It never does under
// testing/synctest without a Source, so that a simulated year stays quick.
func (c Clock) Ticker(period time.Duration) (ticks <-chan time.Time, stop func()) {
	if !c.canJump() {
		return nil, func() {}
	}
	ticker := time.NewTicker(period)
	return ticker.C, ticker.Stop
}
