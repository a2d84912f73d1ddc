package fleet

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/manager"
)

// A Node is what is known of one node.
type Node struct {
	Name string `json:"name"`
	// Report is nil if there is none that can be read, and NoReport says why.
	Report   *Report `json:"report,omitempty"`
	NoReport string  `json:"-"`
	// Probed is the certificate that its kubelet serves.
	Probed *Certificate `json:"probed,omitempty"`
	// CSRs are its latest ones, if they have no certificate.
	CSRs []CSR `json:"requests,omitempty"`

	renew    renewRequest
	kubelet  kubelet
	probeErr error
	// notReady is set while the Node says that its kubelet is not ready.
	notReady *Condition
}

func readNode(object *corev1.Node) Node {
	n := Node{Name: object.Name, NoReport: "no report", renew: parseRenewRequest(object.Annotations[RenewAnnotation]), kubelet: readKubelet(object)}
	for _, c := range object.Status.Conditions {
		// The node controller gives that reason to a Node that has never had a kubelet.
		if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue && c.Reason != "NodeStatusNeverUpdated" {
			n.notReady = &Condition{Type: kubeletReady, Reason: "NotReady", Message: printable(strings.TrimSuffix("the Node is NotReady: "+c.Message, ": "))}
		}
	}
	if text, found := object.Annotations[ReportAnnotation]; found {
		var err error
		if n.Report, err = parseReport(text); err != nil {
			n.NoReport = "its report cannot be read: " + err.Error()
		}
	}
	return n
}

// Certificates returns those of the report. One that the agent does not keep comes from the probe, or else from the kubelet's file.
func (n Node) Certificates() []Certificate {
	r := cmp.Or(n.Report, new(Report))
	all := slices.Clip(r.Certificates)
	for _, c := range []*Certificate{n.Probed, r.Kubelet} {
		if c != nil && !slices.ContainsFunc(all, func(other Certificate) bool { return other.Name == c.Name }) {
			all = append(all, *c)
		}
	}
	return all
}

func (r *Report) keeps(name string) bool {
	return slices.ContainsFunc(r.Certificates, func(c Certificate) bool { return c.Name == name })
}

// A State is the worst that is true of a node.
type State string

// The states.
const (
	Expired  State = "expired"
	Stuck    State = "stuck"
	Overdue  State = "overdue"
	Degraded State = "degraded"
	Silent   State = "silent"
	Healthy  State = "healthy"
)

// States returns them all, worst first.
func States() []State { return []State{Expired, Stuck, Overdue, Degraded, Silent, Healthy} }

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
	// Conditions are the report's and the Node's that do not hold, with one for each type and reason.
	Conditions []Condition `json:"conditions,omitempty"`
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
	trusts, issuers, rank := gates.Trusts.longestLived(), gates.IssuedBy.asIssuers(), States()
	findings := make([]Finding, len(nodes))
	for i, n := range nodes {
		findings[i] = judge(n, now)
		findings[i].Unmet = n.unmet(trusts, issuers, now)
	}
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
	case n.Report == nil && n.probeErr != nil:
		note(Silent, n.NoReport+", and "+n.probeFailure())
	case n.Report == nil && n.Probed == nil:
		note(Silent, n.NoReport)
	case n.probeErr != nil:
		note(Degraded, n.probeFailure())
	case n.Probed == nil || n.Report == nil || !n.Report.keeps(Serving):
	// A kubelet may go on serving a certificate that the agent has replaced.
	case !now.Before(n.Probed.NotAfter):
		f.Invalid = true
		note(Expired, "its kubelet serves a certificate that has expired")
	case n.Probed.Problem != "":
		note(Degraded, "its kubelet serves a wrong certificate: "+n.Probed.Problem)
	}
	r := cmp.Or(n.Report, new(Report))
	if r.Problem != "" {
		note(Stuck, r.Problem)
	}
	conditions := r.Conditions
	if n.notReady != nil {
		conditions = append([]Condition{*n.notReady}, conditions...)
	}
	for _, c := range conditions {
		if !slices.ContainsFunc(f.Conditions, c.sameKind) {
			f.Conditions = append(f.Conditions, c)
			note(Degraded, c.String())
		}
	}
	return f
}

func (n Node) probeFailure() string { return "the probe failed: " + printable(n.probeErr.Error()) }

func (c Condition) String() string { return cmp.Or(c.Message, c.Type+" does not hold") }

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

func (n Node) unmet(trusts CAs, issuers []string, now time.Time) (unmet []string) {
	switch {
	case len(trusts)+len(issuers) == 0:
		return nil
	case n.Report == nil:
		return []string{"not known to comply"}
	case n.Report.isCloned():
		return []string{"not known to comply, since its report is that of one clone"}
	}
	for _, ca := range trusts {
		if why := n.Report.whyNotTrusting(ca, now); why != "" {
			unmet = append(unmet, why)
		}
	}
	if len(trusts) > 0 && slices.ContainsFunc(n.Report.Conditions, func(c Condition) bool { return c.Blocking && c.Type != health.HooksRun }) {
		unmet = append(unmet, "its programs may still have older CAs")
	}
	if len(issuers) > 0 {
		unmet = append(unmet, n.whyNotIssuedBy(issuers, now)...)
	}
	return unmet
}

// Trusts is the gate of that name, for one node and one CA.
func (n Node) Trusts(ca *x509.Certificate) error { return asError(n.unmet(CAs{ca}, nil, time.Now())) }

// IsIssuedBy is the gate IssuedBy for one node, with a probe of its own.
func (n Node) IsIssuedBy(ctx context.Context, cas ...*x509.Certificate) error {
	if n.needsProbe() {
		if n.Probed, n.probeErr = n.probe(ctx, cas); n.probeErr != nil {
			return errors.New(n.probeFailure())
		}
	}
	return asError(n.unmet(nil, CAs(cas).asIssuers(), time.Now()))
}

func asError(unmet []string) error {
	if len(unmet) == 0 {
		return nil
	}
	return errors.New(strings.Join(unmet, "; "))
}

// NotReady is empty unless the Node says that its kubelet is not ready.
func (n Node) NotReady() string { return cmp.Or(n.notReady, new(Condition)).Message }

// endsSoon is how long a trusted CA must still last, or a tenth of its lifetime if that is less.
const endsSoon = 7 * 24 * time.Hour

func (r *Report) whyNotTrusting(ca *x509.Certificate, now time.Time) string {
	id := KeyID(ca)
	i := slices.Index(r.CAs, id)
	if i < 0 {
		return "does not trust the CA " + id
	} else if i >= len(r.CAEnds) {
		return "does not say when its copy of the CA " + id + " ends; upgrade its agent"
	}
	end := time.Unix(r.CAEnds[i], 0).UTC()
	switch {
	case end.Before(ca.NotAfter):
		return fmt.Sprintf("its copy of the CA %s ends at %s, before the one in the file", id, end.Format(time.RFC3339))
	case end.Sub(now) < min(endsSoon, ca.NotAfter.Sub(ca.NotBefore)/10):
		return fmt.Sprintf("its copy of the CA %s ends too soon, at %s", id, end.Format(time.RFC3339))
	}
	return ""
}

// whyNotIssuedBy needs to know both certificates, whoever keeps them.
func (n Node) whyNotIssuedBy(issuers []string, now time.Time) (unmet []string) {
	known := n.Certificates()
	for _, name := range []string{Client, Serving} {
		switch i := slices.IndexFunc(known, func(c Certificate) bool { return c.Name == name }); {
		case i < 0 && name == Serving:
			unmet = append(unmet, "its serving certificate is unknown; use --probe")
		case i < 0:
			unmet = append(unmet, "its client certificate is unknown")
		case !known[i].issuedBy(issuers) && n.Report.keeps(name):
			unmet = append(unmet, "has no "+name+" certificate from that CA")
		case !known[i].issuedBy(issuers):
			unmet = append(unmet, "its kubelet keeps a "+name+" certificate from another CA")
		case !now.Before(known[i].NotAfter):
			unmet = append(unmet, "its "+name+" certificate has expired")
		}
	}
	switch {
	case len(unmet) > 0:
	case n.probeErr != nil || n.Probed != nil && (n.Probed.Problem != "" || !n.Probed.issuedBy(issuers) || !now.Before(n.Probed.NotAfter)):
		return []string{"the probe does not show a valid serving certificate from that CA"}
	case slices.ContainsFunc(n.Report.Conditions, func(c Condition) bool { return c.Blocking }):
		return []string{"its programs may still have older certificates"}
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
	Unmet, SelfSigned  int
}

// Count tallies findings.
func Count(findings []Finding) Tally {
	t := Tally{States: map[State]int{}, Trusting: map[string]int{}, IssuedBy: map[string]int{}}
	for _, f := range findings {
		t.States[f.State]++
		if t.Unmet += min(len(f.Unmet), 1); f.Probed != nil && f.Probed.Problem == errSelfSigned.Error() {
			t.SelfSigned++
		}
		for _, id := range f.Trusted() {
			t.Trusting[id]++
		}
		for _, id := range f.Issuers() {
			t.IssuedBy[id]++
		}
	}
	return t
}
