package fleet

import (
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// resumeWithin is how long an unfinished run is taken up again. After it, the same command means a new renewal.
const resumeWithin = time.Hour

// A Plan is one order, and the nodes that are to get it.
type Plan struct {
	// Nodes has the healthy ones first, so that a stuck one does not stop the others.
	Nodes []string
	// away has the last of them, which have left an earlier order unanswered.
	away map[string]bool
	// Skipped counts those that need no order, and Resumed says that an earlier run gave them this one.
	Skipped int
	Resumed bool
	order   order
}

// NewPlan leaves out the nodes whose certificates are all from one of the CAs.
// With no CAs, it takes up a recent run on the same nodes that did not finish.
func NewPlan(nodes []Node, unlessIssuedBy CAs, now time.Time) (Plan, error) {
	if len(unlessIssuedBy) > maxCAs/4 {
		return Plan{}, errors.New("the file has over 16 CAs; name one with the new CA alone")
	}
	var names []string
	for _, n := range nodes {
		names = append(names, n.Name)
	}
	slices.Sort(names)
	selection := fmt.Sprintf("%.4x", sha256.Sum256([]byte(strings.Join(names, " "))))
	p := Plan{order: order{
		Version: version, ID: strings.Join([]string{now.UTC().Format(time.RFC3339), selection, rand.Text()[:6]}, " "), UnlessIssuedBy: unlessIssuedBy.asIssuers(),
	}}
	if id := unfinishedRun(nodes, selection, now); id != "" && len(unlessIssuedBy) == 0 {
		p.order.ID, p.Resumed = id, true
	}
	p.away = map[string]bool{}
	var last []string
	for _, f := range slices.Backward(Judge(nodes, Gates{IssuedBy: unlessIssuedBy}, now)) {
		switch {
		case len(unlessIssuedBy) > 0 && len(f.Unmet) == 0 || f.hasFinished(p.order.ID):
			p.Skipped++
		case f.Report != nil && f.order.ID != "" && f.order.ID != f.Report.Order:
			last, p.away[f.Name] = append(last, f.Name), true
		default:
			p.Nodes = append(p.Nodes, f.Name)
		}
	}
	p.Nodes = append(p.Nodes, last...)
	return p, nil
}

func (n Node) hasFinished(id string) bool {
	return n.Report != nil && n.Report.Order == id && !n.Report.Renewing
}

// unfinishedRun returns the ID of the latest order to this selection, if a node lacks it or has yet to carry it out.
func unfinishedRun(nodes []Node, selection string, now time.Time) (id string) {
	for _, n := range nodes {
		if parts := strings.Fields(n.order.ID); len(parts) == 3 && parts[1] == selection && len(n.order.UnlessIssuedBy) == 0 {
			if given, err := time.Parse(time.RFC3339, parts[0]); err == nil && now.Sub(given).Abs() < resumeWithin {
				id = max(id, n.order.ID)
			}
		}
	}
	if slices.ContainsFunc(nodes, func(n Node) bool { return n.order.ID != id || n.Report != nil && !n.hasFinished(id) }) {
		return id
	}
	return ""
}
