// Package reload follows key pairs and CA pools in files that something else
// writes, such as a mounted Secret, and makes TLS configurations that use
// whatever is current at each handshake.
//
// A change is live within a second. A replacement that is half written,
// mismatched, empty, missing or expired is reported, and the last good one stays.
package reload
