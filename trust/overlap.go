package trust

import (
	"slices"
	"time"
)

// maxSkew is how far ahead another replica's clock may be. A later mark is void.
const maxSkew = 10 * time.Minute

// A ledger decides what the caBundles of one object should hold. It does no I/O.
//
// A replica may see a change of the source a minute after another, and neither
// knows who is ahead. So each marks the CAs that its own source lacks, and
// leaves the other's marks alone until its source changes or they run out.
type ledger struct {
	overlap time.Duration
	source  *bundle
	// fresh holds from a change of the source until the object has caught up.
	fresh bool
	// leaving has the CAs to put back if the object is wiped during their overlap.
	leaving entries
}

// follow takes note of the CAs that have left the source.
func (l *ledger) follow(source *bundle, now time.Time) {
	if source != l.source && l.source != nil {
		for _, ca := range l.source.cas {
			l.leaving = l.leaving.with(ca, stamp(now))
		}
	}
	l.fresh, l.source = l.fresh || source != l.source, source
	l.leaving = slices.DeleteFunc(l.leaving, func(e entry) bool { return source.has(e.ca) || l.over(e, now) })
}

// remember takes note of the marked CAs that every caBundle holds. One that
// only some hold is not for the other webhooks to trust.
func (l *ledger) remember(bundles []entries) {
	l.fresh = false
	for _, e := range bundles[0] {
		if !l.source.has(e.ca) && !slices.ContainsFunc(bundles, func(b entries) bool { return b.index(e.ca) < 0 }) {
			l.leaving = l.leaving.with(e.ca, e.left)
		}
	}
}

// want returns what should stand in place of held.
func (l *ledger) want(held entries, now time.Time) (want entries) {
	for _, ca := range l.source.cas {
		want = append(want, entry{ca: ca})
	}
	for _, e := range held {
		if e.left.After(now.Add(maxSkew)) {
			e.left = time.Time{}
		}
		switch inSource := l.source.has(e.ca); {
		case !inSource && e.left.IsZero():
			want = want.with(e.ca, stamp(now))
		case !inSource || !l.fresh && !l.over(e, now):
			want = want.with(e.ca, e.left)
		}
	}
	for _, e := range l.leaving {
		// In the last tenth of the overlap, a replica with a faster clock may have removed it.
		if held.index(e.ca) >= 0 || now.Sub(e.left) < l.overlap/10*9 {
			want = want.with(e.ca, e.left)
		}
	}
	return slices.DeleteFunc(want, func(e entry) bool { return !l.source.has(e.ca) && l.over(e, now) })
}

func (l *ledger) over(e entry, now time.Time) bool {
	return l.overlap == 0 || !now.Before(e.left.Add(l.overlap))
}

// due returns when the first mark runs out, or zero.
func (l *ledger) due(bundles []entries) (first time.Time) {
	for _, e := range slices.Concat(bundles...) {
		if end := e.left.Add(l.overlap); !e.left.IsZero() && (first.IsZero() || end.Before(first)) {
			first = end
		}
	}
	return first
}

// stamp rounds up to the second, so that no overlap is cut short.
func stamp(now time.Time) time.Time { return now.Truncate(time.Second).Add(time.Second) }
