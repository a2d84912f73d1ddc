package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

// An Outcome is how an order to one node ended.
type Outcome string

// The outcomes.
const (
	Renewed Outcome = "renewed"
	// Unconfirmed is for a node that is off or does not report. Its order stands.
	Unconfirmed Outcome = "unconfirmed"
	Failed      Outcome = "failed"
	WrongCA     Outcome = "wrong CA"
)

// A Result is one node's Outcome.
type Result struct {
	Node    string
	Outcome Outcome
	Why     string
}

// Pace says how fast orders go out.
type Pace struct {
	// Rate is in nodes a second, and Timeout is how long each may take.
	Rate    float64
	Timeout time.Duration
}

const (
	rolloutTick = 20 * time.Millisecond
	// answerTime is how long a node has to take its order. It covers the longest wait of a report.
	answerTime = 15 * time.Second
	// mostUnanswered is how far the nodes that do not answer may outnumber those that have renewed. A
	// node whose new certificate the API server refuses cannot report that, and looks like one that is off.
	mostUnanswered = 2
)

type rollout struct {
	view *View
	Plan
	Pace
	waiting    map[string]time.Time
	counts     map[Outcome]int
	unanswered int
}

// Renew gives the plan's orders, and tells each node's result. It starts with one node, and
// lets one more work at once for each that succeeds. It returns the nodes that got no order,
// and an error if any got none or failed. The View must be following.
func (v *View) Renew(ctx context.Context, plan Plan, pace Pace, tell func(Result)) (left []string, err error) {
	r := rollout{view: v, Plan: plan, Pace: pace, waiting: map[string]time.Time{}, counts: map[Outcome]int{}}
	text, _ := json.Marshal(plan.order)
	left = plan.Nodes
	var stop error
	for next := time.Now(); ctx.Err() == nil; {
		working := r.collect(tell)
		if stop == nil && len(left) > 0 {
			stop = r.whyStop()
		}
		ordering := stop == nil && len(left) > 0
		if !ordering && len(r.waiting) == 0 {
			return left, cmp.Or(stop, r.failures())
		}
		if !ordering || working >= r.window() || time.Now().Before(next) {
			wallclock.Sleep(ctx, rolloutTick)
			continue
		}
		// The slack of one tick makes up for the sleep, and allows no burst after a pause.
		next = slices.MaxFunc([]time.Time{next, time.Now().Add(-rolloutTick)}, time.Time.Compare).Add(time.Duration(float64(time.Second) / pace.Rate))
		if v.node(left[0]).order.ID != plan.order.ID {
			switch err := annotate(ctx, v.api, left[0], OrderAnnotation, string(text)); {
			case apierrors.IsTooManyRequests(err):
				next = time.Now().Add(max(time.Second, listwatch.RetryAfter(err)))
				continue
			case err != nil && !apierrors.IsNotFound(err):
				return left, fmt.Errorf("write the order on the Node %s: %w", left[0], err)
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

// window never lets more nodes work at once than the rate gives orders to in five seconds.
func (r *rollout) window() int { return 1 + int(min(float64(r.counts[Renewed]), 5*r.Rate)) }

// collect tells the new results, and returns how many nodes are at work.
func (r *rollout) collect(tell func(Result)) (working int) {
	for name, since := range r.waiting {
		n := r.view.node(name)
		taken := n.Report != nil && n.Report.Order == r.order.ID
		outcome, why := r.outcome(n, taken, time.Since(since))
		if outcome == "" {
			if taken || !r.away[name] {
				working++
			}
			continue
		}
		if n.Report != nil && !taken && !r.away[name] {
			r.unanswered++
		}
		delete(r.waiting, name)
		r.counts[outcome]++
		tell(Result{name, outcome, why})
	}
	return working
}

// outcome is empty while there is more to wait for.
func (r *rollout) outcome(n Node, taken bool, waited time.Duration) (Outcome, string) {
	switch {
	case n.Name == "":
		return Unconfirmed, "the Node is gone"
	case n.Report == nil:
		return Unconfirmed, n.NoReport
	case !taken && waited >= min(answerTime, r.Timeout):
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
	if unmet := n.unmet(nil, r.order.UnlessIssuedBy); len(unmet) > 0 {
		return WrongCA, "it renewed, and still " + strings.Join(unmet, " and ")
	}
	return Renewed, ""
}
