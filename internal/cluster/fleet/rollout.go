package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/manager"
)

// resumeWithin is how long an unfinished run is taken up again. After it, the same command means a new renewal.
const resumeWithin = time.Hour

// A Plan is one renew request, and the nodes that are to get it.
type Plan struct {
	// Nodes has the healthy ones first, so that a stuck one does not stop the others.
	Nodes []string
	// away has the last of them, which have left an earlier renew request unanswered.
	away map[string]bool
	// Skipped counts those that need no renew request, and Resumed says that an earlier run gave them this one.
	Skipped int
	Resumed bool
	renew   renewRequest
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
	p := Plan{renew: renewRequest{
		Version: version, ID: strings.Join([]string{now.UTC().Format(time.RFC3339), selection, rand.Text()[:6]}, " "), UnlessIssuedBy: unlessIssuedBy.asIssuers(),
	}}
	if id := unfinishedRun(nodes, selection, now); id != "" && len(unlessIssuedBy) == 0 {
		p.renew.ID, p.Resumed = id, true
	}
	p.away = map[string]bool{}
	var last []string
	for _, f := range slices.Backward(Judge(nodes, Gates{}, now)) {
		switch {
		case f.keepsOnlyFrom(p.renew.UnlessIssuedBy) || f.hasFinished(p.renew.ID):
			p.Skipped++
		case f.Report != nil && f.renew.ID != "" && f.renew.ID != f.Report.RenewID:
			last, p.away[f.Name] = append(last, f.Name), true
		default:
			p.Nodes = append(p.Nodes, f.Name)
		}
	}
	p.Nodes = append(p.Nodes, last...)
	return p, nil
}

// keepsOnlyFrom leaves out a certificate that the kubelet keeps, which no agent can renew.
func (n Node) keepsOnlyFrom(issuers []string) bool {
	return n.Report != nil && !n.Report.isCloned() && slices.ContainsFunc(n.Report.Certificates, Certificate.isNodes) &&
		!slices.ContainsFunc(n.Report.Certificates, func(c Certificate) bool { return c.isNodes() && !c.issuedBy(issuers) })
}

func (n Node) hasFinished(id string) bool {
	return n.Report != nil && !n.Report.isCloned() && n.Report.RenewID == id && !n.Report.Renewing
}

// unfinishedRun returns the ID of the latest renew request to this selection, if a node lacks it or has yet to carry it out.
func unfinishedRun(nodes []Node, selection string, now time.Time) (id string) {
	for _, n := range nodes {
		if parts := strings.Fields(n.renew.ID); len(parts) == 3 && parts[1] == selection && len(n.renew.UnlessIssuedBy) == 0 {
			if given, err := time.Parse(time.RFC3339, parts[0]); err == nil && now.Sub(given).Abs() < resumeWithin {
				id = max(id, n.renew.ID)
			}
		}
	}
	if slices.ContainsFunc(nodes, func(n Node) bool { return n.renew.ID != id || n.Report != nil && !n.hasFinished(id) }) {
		return id
	}
	return ""
}

// An Outcome is how a renew request to one node ended.
type Outcome string

// The outcomes.
const (
	Renewed Outcome = "renewed"
	// Unconfirmed is for a node that is off or does not report. Its renew request stands.
	Unconfirmed Outcome = "unconfirmed"
	Failed      Outcome = "failed"
	WrongCA     Outcome = "wrong CA"
)

// ErrUnconfirmed ends a run in which nothing failed, but not every node is known to have renewed.
var ErrUnconfirmed = errors.New("some nodes have not confirmed")

// A Result is one node's Outcome.
type Result struct {
	Node    string
	Outcome Outcome
	Why     string
	// Late means that the node was told as Unconfirmed before.
	Late bool
}

// RolloutLimits says how fast renew requests go out.
type RolloutLimits struct {
	// Rate is in nodes a second, and Timeout is how long each may take.
	Rate    float64
	Timeout time.Duration
}

const (
	// rateSlack makes up for a late timer, and is too short to allow a burst after a pause.
	rateSlack = 20 * time.Millisecond
	// answerTime is how long a node has to take its renew request. It covers the longest wait of a report.
	answerTime = 15 * time.Second
	// mostUnanswered is how far the nodes that do not answer may outnumber those that have renewed. A
	// node whose new certificate the API server refuses cannot report that, and looks like one that is off.
	mostUnanswered = 2
)

type rollout struct {
	view *View
	Plan
	RolloutLimits
	waiting     map[string]time.Time
	counts      map[Outcome]int
	unanswered  int
	unconfirmed []string
}

// Renew gives the plan's renew requests, and tells each node's result. It starts with one node, and
// lets one more work at once for each that succeeds. It returns the nodes that got no renew request,
// and an error if any got none, failed or did not confirm. The View must be following.
func (v *View) Renew(ctx context.Context, plan Plan, limits RolloutLimits, tell func(Result)) (left []string, err error) {
	r := rollout{view: v, Plan: plan, RolloutLimits: limits, waiting: map[string]time.Time{}, counts: map[Outcome]int{}}
	text, _ := json.Marshal(plan.renew)
	left = plan.Nodes
	var stop error
	for next := time.Now(); ctx.Err() == nil; {
		changed := v.Changed()
		working, wake := r.collect(tell)
		if stop == nil && len(left) > 0 {
			stop = r.whyStop()
		}
		asking := stop == nil && len(left) > 0
		if !asking && len(r.waiting) == 0 {
			r.collectLate(tell)
			if err := cmp.Or(stop, r.failures()); err != nil || r.counts[Unconfirmed] == 0 {
				return left, err
			}
			return left, ErrUnconfirmed
		}
		if hasRoom := asking && working < r.window(); !hasRoom || time.Now().Before(next) {
			if hasRoom {
				wake = earliest(wake, next)
			}
			select {
			case <-ctx.Done():
			case <-changed:
			case <-time.After(time.Until(wake)):
			}
			continue
		}
		next = slices.MaxFunc([]time.Time{next, time.Now().Add(-rateSlack)}, time.Time.Compare).Add(time.Duration(float64(time.Second) / limits.Rate))
		if v.node(left[0]).renew.ID != plan.renew.ID {
			switch err := annotate(ctx, v.conn, left[0], RenewAnnotation, string(text)); {
			case apierrors.IsTooManyRequests(err):
				next = time.Now().Add(max(time.Second, retry.After(err)))
				continue
			case err != nil && !apierrors.IsNotFound(err):
				return left, fmt.Errorf("write the renew request on the Node %s: %w", left[0], err)
			}
		}
		r.waiting[left[0]], left = time.Now(), left[1:]
	}
	return left, context.Cause(ctx)
}

func (r *rollout) whyStop() error {
	switch {
	case r.counts[WrongCA] > 0 || r.counts[Failed]*9 > r.counts[Renewed]:
		return r.failures()
	case r.unanswered > mostUnanswered+r.counts[Renewed]+r.Skipped:
		return errors.New("the nodes do not answer; they are off, or the API server refuses their new certificates")
	}
	return nil
}

func (r *rollout) failures() error {
	switch {
	case r.counts[WrongCA] > 0:
		return errors.New("the signer does not use that CA; switch it first")
	case r.counts[Failed] > 0:
		return errors.New("renewals have failed; their agents keep trying")
	}
	return nil
}

// window never lets more nodes work at once than the rate allows in five seconds.
func (r *rollout) window() int { return 1 + int(min(float64(r.counts[Renewed]), 5*r.Rate)) }

// collect tells the new results, and returns how many nodes are at work, and when the first one's time is up.
func (r *rollout) collect(tell func(Result)) (working int, wake time.Time) {
	for name, since := range r.waiting {
		n := r.view.node(name)
		taken := n.Report != nil && n.Report.RenewID == r.renew.ID
		outcome, why := r.outcome(n, taken, time.Since(since))
		if outcome == "" {
			if taken || !r.away[name] {
				working++
			}
			wake = earliest(wake, since.Add(r.timeLimit(taken)))
			continue
		}
		if n.Report != nil && !n.Report.isCloned() && !taken && !r.away[name] {
			r.unanswered++
		}
		delete(r.waiting, name)
		if r.counts[outcome]++; outcome == Unconfirmed {
			r.unconfirmed = append(r.unconfirmed, name)
		}
		tell(Result{Node: name, Outcome: outcome, Why: why})
	}
	return working, wake
}

// collectLate finds the nodes that have confirmed after their time, as they do behind a busy server.
func (r *rollout) collectLate(tell func(Result)) {
	for _, name := range r.unconfirmed {
		if n := r.view.node(name); n.hasFinished(r.renew.ID) {
			if outcome, _ := r.outcome(n, true, 0); outcome == Renewed {
				r.counts[Unconfirmed]--
				r.counts[Renewed]++
				tell(Result{Node: name, Outcome: Renewed, Late: true})
			}
		}
	}
}

func (r *rollout) timeLimit(taken bool) time.Duration {
	if taken {
		return r.Timeout
	}
	return min(answerTime, r.Timeout)
}

// outcome is empty while there is more to wait for.
func (r *rollout) outcome(n Node, taken bool, waited time.Duration) (Outcome, string) {
	switch {
	case n.Name == "":
		return Unconfirmed, "the Node is gone"
	case n.Report == nil:
		return Unconfirmed, n.NoReport
	case n.Report.isCloned():
		return Unconfirmed, "two agents write its report"
	case !taken && waited >= r.timeLimit(taken):
		return Unconfirmed, "no answer; its agent will renew when it returns"
	case !taken:
		return "", ""
	}
	refused := func(c Certificate) bool {
		return c.isNodes() && c.State == manager.BackingOff && c.Cause != manager.APIError
	}
	missing := func(c Certificate) bool { return c.isNodes() && c.NotAfter.IsZero() }
	switch busy := n.Report.Renewing || slices.ContainsFunc(n.Report.Certificates, missing); {
	case busy && (waited >= r.Timeout || slices.ContainsFunc(n.Report.Certificates, refused)):
		return Failed, cmp.Or(strings.Join(judge(n, time.Now()).Why, "; "), "not done in time")
	case busy:
		return "", ""
	}
	if issuers := r.renew.UnlessIssuedBy; len(issuers) > 0 && !n.keepsOnlyFrom(issuers) {
		return WrongCA, "it renewed, and still has a certificate from another CA"
	}
	return Renewed, ""
}
