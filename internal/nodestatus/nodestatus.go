// Package nodestatus has the status type of package node, so that package
// metrics can read it without linking SSH.
package nodestatus

// Status is documented in package node.
type Status struct {
	WatchErr, KubeconfigErr, CAErr error
}
