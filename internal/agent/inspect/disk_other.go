//go:build !linux

package inspect

// diskIsFull leaves it to the agent's report to name a failed write.
func diskIsFull(string) bool { return false }
