package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/manager"
)

// A Node is what is known of one node.
type Node struct {
	Name string `json:"name"`
	// Report is nil if there is none that can be read, and NoReport says why.
	Report   *Report `json:"report,omitempty"`
	NoReport string  `json:"-"`
	// Probed is the certificate that a node without a report serves.
	Probed *Certificate `json:"probed,omitempty"`
	// CSRs are its latest ones, if they have no certificate.
	CSRs []CSR `json:"requests,omitempty"`

	renew renewRequest
}

func readNode(object *metav1.PartialObjectMetadata) Node {
	n := Node{Name: object.Name, NoReport: "no report", renew: parseRenewRequest(object.Annotations[RenewAnnotation])}
	if text, found := object.Annotations[ReportAnnotation]; found {
		var err error
		if n.Report, err = parseReport(text); err != nil {
			n.NoReport = "its report cannot be read: " + err.Error()
		}
	}
	return n
}

// Certificates returns those of the report, or the probed one.
func (n Node) Certificates() []Certificate {
	switch {
	case n.Report != nil:
		return n.Report.Certificates
	case n.Probed != nil:
		return []Certificate{*n.Probed}
	}
	return nil
}

// A State is the worst that is true of a node.
type State string

// The states.
const (
	Expired State = "expired"
	Stuck   State = "stuck"
	Overdue State = "overdue"
	Silent  State = "silent"
	Healthy State = "healthy"
)

// States returns them all, worst first.
func States() []State { return []State{Expired, Stuck, Overdue, Silent, Healthy} }

// overdueAfter allows for a rotation and its report.
const overdueAfter = 10 * time.Second

// Gates are conditions that each node must be known to meet. Either may be empty.
type Gates struct {
	// A node must trust all of Trusts, and have its two certificates from any of IssuedBy.
	Trusts, IssuedBy CAs
}

// Any reports whether there is a gate.
func (g Gates) Any() bool { return len(g.Trusts)+len(g.IssuedBy) > 0 }

// A Finding is a Node, judged.
type Finding struct {
	Node
	State State    `json:"state"`
	Why   []string `json:"why,omitempty"`
	// Invalid means that a certificate is missing or has expired.
	Invalid bool `json:"invalid,omitempty"`
	// Unmet says why the node does not pass the gates.
	Unmet []string `json:"unmet,omitempty"`
	// NotAfter and RotateAt are the earliest of its certificates'.
	NotAfter time.Time `json:"notAfter,omitzero"`
	RotateAt time.Time `json:"rotateAt,omitzero"`
}

// Judge returns a Finding for each node, worst first.
func Judge(nodes []Node, gates Gates, now time.Time) []Finding {
	trusts, issuers, rank := gates.Trusts.keyIDs(), gates.IssuedBy.asIssuers(), States()
	findings := make([]Finding, len(nodes))
	for i, n := range nodes {
		findings[i] = judge(n, now)
		findings[i].Unmet = n.unmet(trusts, issuers)
	}
	// slices.SortFunc would add 25 KB to the binary for each type.
	sort.Slice(findings, func(i, j int) bool {
		a, b := &findings[i], &findings[j]
		return cmp.Or(slices.Index(rank, a.State)-slices.Index(rank, b.State), len(b.Unmet)-len(a.Unmet), a.NotAfter.Compare(b.NotAfter), strings.Compare(a.Name, b.Name)) < 0
	})
	return findings
}

func judge(n Node, now time.Time) Finding {
	f := Finding{Node: n, State: Healthy}
	note := func(state State, why string) {
		f.Why = append(f.Why, why)
		if slices.Index(States(), state) < slices.Index(States(), f.State) {
			f.State = state
		}
	}
	for _, c := range n.Certificates() {
		f.NotAfter, f.RotateAt = earliest(f.NotAfter, c.NotAfter), earliest(f.RotateAt, c.RotateAt)
		f.Invalid = f.Invalid || !now.Before(c.NotAfter)
		why := c.why(now)
		if slices.ContainsFunc(n.CSRs, func(r CSR) bool { return r.Name == c.Request }) {
			why = c.Problem // The cluster knows more about the request.
		}
		switch {
		case c.NotAfter.IsZero():
			note(Stuck, "no "+c.Name+" certificate")
		case !now.Before(c.NotAfter):
			note(Expired, fmt.Sprintf("the %s certificate has expired", c.Name))
		case now.Sub(c.RotateAt) > overdueAfter:
			note(Overdue, fmt.Sprintf("the %s certificate is past its deadline", c.Name))
		}
		if why != "" {
			note(Stuck, c.Name+": "+why)
		}
	}
	for _, r := range n.CSRs {
		note(Stuck, r.String())
	}
	switch {
	case n.Report != nil && n.Report.Problem != "":
		note(Stuck, n.Report.Problem)
	case n.Report == nil && n.Probed == nil:
		note(Silent, n.NoReport)
	}
	return f
}

// why is empty unless the agent waits for something.
func (c Certificate) why(now time.Time) string {
	switch {
	case c.Problem != "":
		return c.Problem
	case c.Request != "" && (c.NotAfter.IsZero() || now.Sub(c.Since).Abs() > overdueAfter):
		return "request " + c.Request + " has no answer"
	case c.State == manager.Throttled:
		return "its names change too often"
	}
	return ""
}

func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (n Node) unmet(trusts, issuers []string) (unmet []string) {
	if n.Report == nil {
		if len(trusts)+len(issuers) > 0 {
			return []string{"not known to comply"}
		}
		return nil
	}
	for _, id := range trusts {
		if !slices.Contains(n.Report.CAs, id) {
			unmet = append(unmet, "does not trust the CA "+id)
		}
	}
	if len(issuers) > 0 && !slices.ContainsFunc(n.Report.Certificates, Certificate.isNodes) {
		unmet = append(unmet, "reports neither a client nor a serving certificate")
	}
	for _, c := range n.Report.Certificates {
		if len(issuers) > 0 && c.isNodes() && !c.issuedBy(issuers) {
			unmet = append(unmet, fmt.Sprintf("has no %s certificate from that CA", c.Name))
		}
	}
	return unmet
}

// Trusted returns the key ID of each CA that the node says it trusts.
func (n Node) Trusted() []string {
	if n.Report == nil {
		return nil
	}
	return slices.Compact(slices.Sorted(slices.Values(n.Report.CAs)))
}

// Issuers returns the key ID of each CA that signed the client or the serving certificate.
func (n Node) Issuers() (ids []string) {
	for _, c := range n.Certificates() {
		if c.isNodes() && len(c.IssuerKeys) > 0 && !slices.Contains(ids, c.IssuerKeys[0]) {
			ids = append(ids, c.IssuerKeys[0])
		}
	}
	return ids
}

// A Tally counts nodes. Trusting and IssuedBy are by key ID.
type Tally struct {
	States             map[State]int
	Trusting, IssuedBy map[string]int
	Unmet              int
}

// Count tallies findings.
func Count(findings []Finding) Tally {
	t := Tally{States: map[State]int{}, Trusting: map[string]int{}, IssuedBy: map[string]int{}}
	for _, f := range findings {
		t.States[f.State]++
		t.Unmet += min(len(f.Unmet), 1)
		for _, id := range f.Trusted() {
			t.Trusting[id]++
		}
		for _, id := range f.Issuers() {
			t.IssuedBy[id]++
		}
	}
	return t
}
