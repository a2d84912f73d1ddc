package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/certrotor/certrotor/health"
	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
	"github.com/certrotor/certrotor/manager"
)

const (
	// A report is written once it has stood for settleTime, so that a rotation is one write.
	// A renewal that goes well gets busyRounds to end.
	settleTime, settleRounds, busyRounds = 500 * time.Millisecond, 6, 16
	// After writeBurst writes there is one for each writeInterval.
	writeBurst, writeInterval = 6, 10 * time.Second
	// Clones that know of each other write in turns of cloneTurn. One forgets the other after cloneMemory.
	cloneTurn, cloneMemory = 30 * time.Second, 90 * time.Second
	// maxOthers is more further certificates than fit into a report.
	maxOthers = 32
)

// A reporter keeps a Member's report on its Node.
type reporter struct {
	*Member
	agentID string
	draft   atomic.Pointer[draft]

	// mu guards what a report remembers, to say the same while the API server is away.
	mu           sync.Mutex
	certificates map[*manager.Manager]described

	// The rest belongs to run. own has the latest reports that were not another agent's.
	own       []string
	lastSeen  *string
	rivalSeen time.Time
}

// A draft is a report that stands until one of its channels is closed.
type draft struct {
	text string
	// busy means that a valid certificate is being replaced, with no fault so far.
	busy       bool
	conditions []Condition
	changed    struct{ node, progress, client, serving, others, polled <-chan struct{} }
}

func newReporter(m *Member) *reporter {
	// A restart of the agent keeps its ID, and so costs no write.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	host, _ := os.Hostname()
	dir, _ := filepath.Abs(m.Dir)
	return &reporter{Member: m, agentID: fmt.Sprintf("%.4x", sha256.Sum256([]byte(cmp.Or(string(boot), host)+dir)))}
}

// A write is the latest report that went out, and the Node as it was before.
type write struct {
	text   string
	before *corev1.Node
}

// isOutdated allows for a watch that has not shown the write yet.
func (w write) isOutdated(object *corev1.Node, text string) bool {
	if object == w.before {
		return object != nil && text != w.text
	}
	return object != nil && text != object.Annotations[ReportAnnotation]
}

func (r *reporter) run(ctx context.Context) error {
	conn, err := kube.Connect(r.Node.RESTConfig())
	if err != nil {
		return err
	}
	var (
		limiter  = flowcontrol.NewTokenBucketRateLimiter(float32(1/writeInterval.Seconds()), writeBurst)
		failures retry.Counter
		fault    retry.Fault
		last     write
	)
	for ctx.Err() == nil {
		if d := r.settle(ctx); !last.isOutdated(r.Node.Object(), d.text) {
			r.awaitChange(ctx, d, last)
			continue
		}
		if wait := r.untilTurn(); wait > 0 {
			wallclock.Sleep(ctx, wait)
		}
		_ = limiter.Wait(ctx)
		next := write{r.redraft().text, r.Node.Object()}
		if ctx.Err() != nil || !last.isOutdated(next.before, next.text) {
			continue
		}
		r.noteOwn(next.text) // A write that fails may still have landed.
		err := annotate(ctx, conn, next.before.Name, ReportAnnotation, next.text)
		if fault.IsNew(err) && ctx.Err() == nil {
			r.Logger.Warn("cannot write the report on the Node; will try again", "error", err)
		}
		if err != nil {
			wallclock.Sleep(ctx, failures.FailAfter(retry.After(err)))
			continue
		}
		last = next
		failures.Reset()
	}
	return nil
}

// settle returns a draft once it has stopped changing, or has changed for too long.
// It also bounds the work: however many entries change, each draft is followed by a pause.
func (r *reporter) settle(ctx context.Context) *draft {
	d := r.redraft()
	for round, previous := 0, ""; d.text != previous && round < settleRounds || d.busy && round < busyRounds; round++ {
		wallclock.Sleep(ctx, settleTime)
		previous, d = d.text, r.redraft()
	}
	return d
}

// awaitChange returns when the Node may need another report. A heartbeat costs it one comparison.
func (r *reporter) awaitChange(ctx context.Context, d *draft, last write) {
	var rivalForgotten <-chan time.Time
	if !r.rivalSeen.IsZero() {
		rivalForgotten = time.After(cloneMemory - time.Since(r.rivalSeen))
	}
	for {
		objectChanged := r.Node.ObjectChanged()
		if last.isOutdated(r.Node.Object(), d.text) {
			return
		}
		select {
		case <-objectChanged:
			continue
		case <-ctx.Done():
		case <-rivalForgotten:
		case <-d.changed.node:
		case <-d.changed.progress:
		case <-d.changed.client:
		case <-d.changed.serving:
		case <-d.changed.others:
		case <-d.changed.polled:
		}
		return
	}
}

func (r *reporter) redraft() *draft {
	d := new(draft)
	d.changed.node, d.changed.progress, d.changed.polled = r.Node.StatusChanged(), r.progress.Changed(), r.polled.Changed()
	d.changed.client, d.changed.serving = statusChanged(r.Node.Client()), statusChanged(r.Node.Serving())
	if r.OthersChanged != nil {
		d.changed.others = r.OthersChanged()
	}
	if r.hasRival() {
		d.conditions = []Condition{{soleAgent, "Cloned", "two agents write this Node's report; give each machine a name of its own", true}}
	}
	var all health.Conditions
	if r.Conditions != nil {
		all = r.Conditions()
	}
	d.conditions = append(d.conditions, summarize(all)...)
	report := r.report(d.conditions)
	d.busy = r.lastSeen != nil && *r.lastSeen != "" && (report.Renewing || slices.ContainsFunc(all, isUnderWay) ||
		slices.ContainsFunc(report.Certificates, func(c Certificate) bool { return c.State == manager.Requesting })) &&
		!slices.ContainsFunc(report.Certificates, func(c Certificate) bool { return c.Problem != "" || c.NotAfter.IsZero() })
	d.text = report.encode()
	if previous := r.draft.Swap(d); previous == nil || previous.text != d.text {
		r.changed.Send()
	}
	return d
}

func isUnderWay(c health.Condition) bool { return c.State == health.Unknown && !c.Passing }

// isCurrent reports whether text is the report that would be written now, given the latest draft's conditions.
func (r *reporter) isCurrent(text string) bool {
	d := r.draft.Load()
	return d != nil && d.text == text && r.report(d.conditions).encode() == text
}

func (r *reporter) noteOwn(text string) {
	if !slices.Contains(r.own, text) {
		r.own = append(r.own[max(0, len(r.own)-2*writeBurst):], text)
	}
}

// hasRival reports whether another agent has lately written the report. The one that was there at the start does not count.
func (r *reporter) hasRival() bool {
	if time.Since(r.rivalSeen) >= cloneMemory {
		r.rivalSeen = time.Time{}
	}
	if object := r.Node.Object(); object != nil {
		text := object.Annotations[ReportAnnotation]
		if r.lastSeen != nil && text != *r.lastSeen && !slices.Contains(r.own, text) {
			if _, err := parseReport(text); err == nil {
				if r.rivalSeen.IsZero() {
					r.Logger.Warn("another agent writes this Node's report; give each machine a name of its own")
				}
				r.rivalSeen = time.Now()
			}
		}
		r.lastSeen = &text
	}
	return !r.rivalSeen.IsZero()
}

// untilTurn is how long to leave a rival's report standing, which is only if it tells of the clones too.
func (r *reporter) untilTurn() time.Duration {
	if r.rivalSeen.IsZero() {
		return 0
	}
	if standing, err := parseReport(*r.lastSeen); err != nil || !standing.isCloned() {
		return 0
	}
	return cloneTurn - time.Since(r.rivalSeen)
}

// summarize returns the lasting conditions that do not hold, the gravest first, with one for each type and reason.
func summarize(all health.Conditions) (summary []Condition) {
	unmet := slices.DeleteFunc(all.Unmet(health.Attention), func(c health.Condition) bool { return c.Passing })
	sort.Slice(unmet, func(i, j int) bool {
		a, b := &unmet[i], &unmet[j]
		return cmp.Or(cmp.Compare(b.Blocks, a.Blocks), cmp.Compare(a.Type, b.Type), cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Message, b.Message)) < 0
	})
	var more [maxConditions]int
	for _, c := range unmet {
		c.Output = ""
		next := Condition{c.Type, c.Reason, c.String(), c.Blocks >= health.Completion}
		if i := slices.IndexFunc(summary, next.sameKind); i >= 0 {
			more[i]++
		} else if len(summary) < maxConditions {
			summary = append(summary, next)
		}
	}
	for i := range summary {
		if more[i] > 0 {
			suffix := fmt.Sprintf(" (and %d more)", more[i])
			summary[i].Message = cut(summary[i].Message, maxText-len(suffix)) + suffix
		}
	}
	return summary
}

func (r *reporter) report(conditions []Condition) Report {
	cas, taken := r.trusted(), r.progress.Load()
	report := Report{Agent: r.agentID, Conditions: slices.Clone(conditions), RenewID: taken.ID, Renewing: len(taken.remaining(r.serials())) > 0}
	kubeconfigErr := r.Node.Status().KubeconfigErr
	// If the kubeconfig cannot be written its readers may lack the CAs, so no gate must open.
	if kubeconfigErr == nil {
		// The newest come first, since a very long list is cut.
		distinct := cas.longestLived()
		slices.SortStableFunc(distinct, func(a, b *x509.Certificate) int { return b.NotBefore.Compare(a.NotBefore) })
		for _, ca := range distinct {
			report.CAs, report.CAEnds = append(report.CAs, KeyID(ca)), append(report.CAEnds, ca.NotAfter.Unix())
		}
	}
	if err := errors.Join(r.LastingCAErr(), kubeconfigErr); err != nil {
		report.Problem = err.Error()
	}
	if contents, err := pemfile.ParseBundle([]byte(r.polled.Load().kubeletPEM)); err == nil {
		name, _ := r.kubelets()
		report.Kubelet = describeChain(name, contents.Certificates, cas)
	}
	if report.Certificates, report.Adopted = r.describeAll(cas), r.Adopted != nil; report.Adopted {
		if first := r.Adopted(); first != nil {
			report.Certificates = slices.Insert(report.Certificates, len(r.managers()), *first)
		}
	}
	return report
}

// described is a manager's certificate, but for its issuer, which is costly to find.
type described struct {
	Certificate
	leaf *x509.Certificate
	pair *tls.Certificate
	// fault and storeFault are the last that were not passing.
	fault, storeFault error
}

// describeAll returns the node's own certificates, and then the first of the others: those in trouble, and those that expire first.
func (r *reporter) describeAll(cas CAs) (certificates []Certificate) {
	managers := r.managers()
	own := len(managers)
	if r.Others != nil {
		for name, m := range r.Others() {
			if name != Client && name != Serving {
				managers[name] = m
			}
		}
	}
	r.mu.Lock()
	all, next := make([]*described, 0, len(managers)), make(map[*manager.Manager]described, len(managers))
	for name, m := range managers {
		d := r.certificates[m]
		d.update(name, m)
		all, next[m] = append(all, &d), d
	}
	r.certificates = next
	r.mu.Unlock()
	sort.Slice(all, func(i, j int) bool {
		a, b := all[i], all[j]
		if a.isNodes() != b.isNodes() {
			return a.isNodes()
		}
		return cmp.Or(cmp.Compare(b.Problem, a.Problem), cmp.Compare(b.Request, a.Request), a.NotAfter.Compare(b.NotAfter), cmp.Compare(a.Name, b.Name)) < 0
	})
	for _, d := range all[:min(len(all), own+maxOthers)] {
		if d.leaf != nil {
			d.Issuer, d.IssuerKeys = d.leaf.Issuer.String(), issuerKeysOf(d.leaf, d.pair, cas)
		}
		certificates = append(certificates, d.Certificate)
	}
	return certificates
}

// update keeps the earlier state and CSR while m cannot get through to the API server.
func (d *described) update(name string, m *manager.Manager) {
	pair, s := m.Current(), m.Status()
	unsent := s.State == manager.Requesting && s.Stage == "" && s.Err == nil
	if !unsent && (s.Cause == manager.KeyError || !retry.IsPassing(s.Err)) {
		d.State, d.Cause, d.Request, d.Since, d.fault = s.State, s.Cause, s.Request, s.Since.UTC().Truncate(time.Second), s.Err
	}
	if !retry.IsPassing(s.StoreErr) {
		d.storeFault = s.StoreErr
	}
	d.Name, d.Problem, d.leaf, d.pair = name, "", s.Certificate, pair
	if err := errors.Join(s.KeyErr, d.fault, d.storeFault); err != nil {
		d.Problem = err.Error()
	}
	d.NotAfter, d.RotateAt = time.Time{}, time.Time{}
	if d.leaf != nil {
		d.NotAfter, d.RotateAt = d.leaf.NotAfter.UTC(), s.RotateAt.UTC().Truncate(time.Second)
	}
}

// issuerKeysOf is [issuerKeys] with the intermediates of pair. That is nil once leaf has expired.
func issuerKeysOf(leaf *x509.Certificate, pair *tls.Certificate, cas CAs) []string {
	if leaf == nil {
		return nil
	}
	return issuerKeys(leaf, slices.Concat(cas, chain.Intermediates(pair)))
}

// ReportFailure adds a blocking condition to the report on a Node, if it has one, for an agent that cannot start.
func ReportFailure(ctx context.Context, conn *kube.Conn, name string, failure error) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	object, err := kube.NodeMetadata().On(conn, "").Get(ctx, name, metav1.GetOptions{})
	report, unreadable := parseReport(object.Annotations[ReportAnnotation])
	if err != nil || unreadable != nil {
		return err
	}
	report.Conditions = []Condition{{health.Opened, "CannotOpen", failure.Error(), true}}
	if text := report.encode(); text != object.Annotations[ReportAnnotation] {
		return annotate(ctx, conn, name, ReportAnnotation, text)
	}
	return nil
}

// DropReport is for a node whose agent has stopped for good.
func DropReport(ctx context.Context, conn *kube.Conn, name string) error {
	return annotate(ctx, conn, name, ReportAnnotation, "")
}
