package csr

import (
	"fmt"
	"strings"
)

// An Outcome is the way in which a request ended without a certificate.
type Outcome string

// After Deleted, the same Request can be made again. The other outcomes take a new key.
const (
	// Denied is an approver's refusal.
	Denied Outcome = "denied"
	// Failed is a signer's refusal.
	Failed Outcome = "failed"
	// Deleted means that the request left the cluster before it was answered.
	Deleted Outcome = "deleted"
	// Foreign means that someone else's request has this one's name.
	Foreign Outcome = "foreign"
	// Renamed means that the Client filed the request under another name, as with
	// GenerateName, where it could not be found again. Use [Spec.NamePrefix].
	Renamed Outcome = "renamed"
	// BadAnswer means that what the signer returned cannot be used.
	BadAnswer Outcome = "bad_answer"
)

// An Error is the end of a request, as opposed to a failure to reach the API.
type Error struct {
	// Request is the request's name.
	Request string
	Outcome Outcome
	// Reason and Message may be text from the cluster. Error quotes them.
	Reason, Message string
}

func (e *Error) Error() string {
	what := "was " + string(e.Outcome)
	switch e.Outcome {
	case Failed:
		what = "failed at the signer"
	case Foreign:
		what = "is someone else's"
	case BadAnswer:
		what = "got a bad answer"
	}
	if detail := strings.Trim(e.Reason+": "+e.Message, ": "); detail != "" {
		return fmt.Sprintf("request %s %s: %q", e.Request, what, detail)
	}
	return fmt.Sprintf("request %s %s", e.Request, what)
}
