// Package truststatus has the status types of package trust, so that package
// metrics can read them without linking SSH and SFTP.
package truststatus

import "time"

// Status is a snapshot of a Syncer.
type Status struct {
	// CAs counts the certificates in the bundle. It is zero until every source has been good once.
	CAs int
	// NotAfter is the expiry of the longest-lived one.
	NotAfter time.Time
	// Sources and Targets are in the order of the Config, without repeats.
	Sources, Targets []EndpointStatus
}

// EndpointStatus is a snapshot of one source or target.
type EndpointStatus struct {
	// Name is the source or the target.
	Name string
	// Err says what is wrong, or is nil. It is not nil before the first attempt has ended.
	Err error
	// GoodAt is when it was last found good, or made so. It is zero if it never was.
	GoodAt time.Time
	// Changes counts the contents taken from a source, or the writes to a target.
	Changes uint64
	// Failures counts the faults. One that lasts counts once.
	Failures uint64
}
