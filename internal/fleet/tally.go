package fleet

import "slices"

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
