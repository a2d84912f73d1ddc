package deliver

import "time"

// StartedBy returns the start of a process, as it seems by another clock.
func StartedBy(pid int, now func() time.Time) (time.Time, error) {
	p, err := inspectAt(pid, now)
	return p.started, err
}

// DoubtOf judges a process ID that no test may risk signalling.
func DoubtOf(pid int) error { return pidFile{pid: pid}.doubt() }
