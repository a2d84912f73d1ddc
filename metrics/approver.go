package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certrotor/certrotor/approver"
)

// Approver returns the collector for an approver. Pass it the Status method of an approver.Approver.
func Approver(status func() approver.Status) prometheus.Collector {
	c := new(collector)
	var (
		ready    = c.gauge("approver_ready", "1 while the approver has a complete picture of the cluster, and judges requests.")
		nodes    = c.gauge("approver_nodes", "Nodes that the approver knows.")
		pins     = c.gauge("approver_pins", "Pinned hosts that the approver knows.")
		clones   = c.gauge("approver_cloned_hosts", "Pinned hosts whose key a second machine has used.")
		pending  = c.gauge("approver_pending_requests", "Requests that nobody has decided.")
		oldest   = c.gauge("approver_oldest_pending_timestamp_seconds", "When the oldest undecided request was created. Absent if there is none.")
		waiting  = c.gauge("approver_waiting_requests", "Undecided requests whose last verdict is to wait.", "reason")
		verdicts = c.counter("approver_verdicts_total", "Verdicts, with those that a dry run or never-deny mode withholds.", "verdict", "reason")
		failures = c.counter("approver_write_failures_total", "Failed writes of a verdict or to a pin. Losing to another replica is not one.")
	)
	c.read = func(report sample) {
		now := status()
		report(ready, oneIf(now.Err == nil))
		report(nodes, float64(now.Nodes))
		report(pins, float64(now.Pins))
		report(clones, float64(now.Clones))
		report(pending, float64(now.Pending))
		if !now.OldestPending.IsZero() {
			report(oldest, timestamp(now.OldestPending))
		}
		for reason, count := range now.Waiting {
			report(waiting, float64(count), reason)
		}
		report(verdicts, float64(now.Approvals), "approve", "NodeOwnsNames")
		for reason, count := range now.ClientApprovals {
			report(verdicts, float64(count), "approve", reason)
		}
		if len(now.ClientApprovals) > 0 {
			report(verdicts, float64(now.FirstUses), "pin", "FirstUse")
		}
		for reason, count := range now.Denials {
			report(verdicts, float64(count), "deny", reason)
		}
		for reason, count := range now.Waits {
			report(verdicts, float64(count), "wait", reason)
		}
		report(failures, float64(now.WriteFailures))
	}
	return c
}
