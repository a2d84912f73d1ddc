package cabundle

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"slices"
	"time"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// maxSkew is how far ahead another replica's clock may be. A later mark is void.
const maxSkew = 10 * time.Minute

// An overlap decides what the caBundles of one object should hold. It does no I/O.
//
// A replica may see a change of the source a minute after another, and neither
// knows who is ahead. So each marks the CAs that its own source lacks, and
// leaves the other's marks alone until its source changes or they run out.
type overlap struct {
	period time.Duration
	source *bundle.Bundle
	// sourceChanged holds from a change of the source until the object has caught up.
	sourceChanged bool
	// leaving has the CAs to put back if the object is wiped during their overlap.
	leaving entries
	// seen has the id of each CA that the source has had in this run.
	seen map[string]bool
}

// follow takes note of the CAs that have left the source.
func (o *overlap) follow(source *bundle.Bundle, now time.Time) {
	if source != o.source && o.source != nil {
		for _, ca := range o.source.CAs {
			o.leaving = o.leaving.with(ca, stamp(now))
		}
	}
	for _, ca := range source.CAs {
		o.seen[id(ca)] = true
	}
	o.sourceChanged, o.source = o.sourceChanged || source != o.source, source
	o.leaving = slices.DeleteFunc(o.leaving, func(e entry) bool { return source.Has(e.ca) || o.ended(e, now) })
}

// remember takes note of the marked CAs that every caBundle holds. One that
// only some hold is not for the other webhooks to trust.
func (o *overlap) remember(bundles []entries) {
	o.sourceChanged = false
	for _, e := range bundles[0] {
		if !e.foreign && !o.source.Has(e.ca) && !slices.ContainsFunc(bundles, func(b entries) bool { return b.index(e.ca) < 0 }) {
			o.leaving = o.leaving.with(e.ca, e.left)
		}
	}
}

// want returns what should stand in place of held.
func (o *overlap) want(held entries, now time.Time) (want entries) {
	for _, ca := range o.source.CAs {
		want = append(want, entry{ca: ca})
	}
	for _, e := range held {
		if e.left.After(now.Add(maxSkew)) {
			e.left = time.Time{}
		}
		switch inSource := o.source.Has(e.ca); {
		case !o.owns(e):
			want = append(want, e)
		case !inSource && e.left.IsZero():
			want = want.with(e.ca, stamp(now))
		case !inSource || !o.sourceChanged && !o.ended(e, now):
			want = want.with(e.ca, e.left)
		}
	}
	for _, e := range o.leaving {
		// In the last tenth of the overlap, a replica with a faster clock may have removed it.
		if held.index(e.ca) >= 0 || now.Sub(e.left) < o.period/10*9 {
			want = want.with(e.ca, e.left)
		}
	}
	return slices.DeleteFunc(want, func(e entry) bool { return !e.foreign && !o.source.Has(e.ca) && o.ended(e, now) })
}

// owns reports whether a CA came from the sources. No other is ever removed.
func (o *overlap) owns(e entry) bool { return !e.foreign || o.seen[id(e.ca)] }

func (o *overlap) ended(e entry, now time.Time) bool {
	return o.period == 0 || !now.Before(e.left.Add(o.period))
}

// due returns when the first mark runs out, or zero.
func (o *overlap) due(bundles []entries) (first time.Time) {
	for _, e := range slices.Concat(bundles...) {
		if end := e.left.Add(o.period); !e.left.IsZero() && (first.IsZero() || end.Before(first)) {
			first = end
		}
	}
	return first
}

// stamp rounds up to the second, so that no overlap is cut short.
func stamp(now time.Time) time.Time { return now.Truncate(time.Second).Add(time.Second) }

// mark starts the line above a CA that is on its way out of a caBundle. With
// the time in the bundle itself, a restart or another replica finds it, and no
// other field of the object has to change.
const mark = "# certrotor: left the source at "

// ownMark starts the first line, which has the id of each CA that came from the sources.
const ownMark = "# certrotor: from the source:"

// An entry is a CA in a caBundle, and the time of its mark, if it has one.
type entry struct {
	ca   *x509.Certificate
	left time.Time
	// foreign means that the caBundle does not say that the CA came from the sources.
	foreign bool
}

func id(ca *x509.Certificate) string {
	sum := sha256.Sum256(ca.Raw)
	return hex.EncodeToString(sum[:8])
}

type entries []entry

// parseEntries finds the CAs that the API server would find. The data is sound
// if every block in it is one of them.
func parseEntries(data []byte) (found entries, sound bool) {
	blocks := bytes.Count(data, []byte("-----BEGIN"))
	_, own, _ := bytes.Cut(data, []byte(ownMark))
	own, _, _ = bytes.Cut(own, []byte("\n"))
	for {
		block, rest := pem.Decode(data)
		if block == nil {
			return found, len(found) == blocks
		}
		_, stamp, _ := bytes.Cut(data[:len(data)-len(rest)], []byte(mark))
		stamp, _, _ = bytes.Cut(stamp, []byte("\n"))
		left, _ := time.Parse(time.RFC3339, string(bytes.TrimSpace(stamp)))
		if ca, err := x509.ParseCertificate(block.Bytes); err == nil && bundle.IsCertificate(block) {
			found = found.with(ca, left)
			e := &found[found.index(ca)]
			e.foreign = e.left.IsZero() && !bytes.Contains(own, []byte(id(ca)))
		}
		data = rest
	}
}

func (es entries) encode() (text []byte) {
	text = []byte(ownMark)
	for _, e := range es {
		if !e.foreign {
			text = append(text, " "+id(e.ca)...)
		}
	}
	text = append(text, '\n')
	for _, e := range es {
		if !e.left.IsZero() {
			text = append(text, mark+e.left.UTC().Format(time.RFC3339)+"\n"...)
		}
		text = append(text, pemfile.EncodeCertificates(e.ca.Raw)...)
	}
	return text
}

func (es entries) certificates() (cas []*x509.Certificate) {
	for _, e := range es {
		cas = append(cas, e.ca)
	}
	return cas
}

func (es entries) index(ca *x509.Certificate) int {
	return slices.IndexFunc(es, func(e entry) bool { return e.ca.Equal(ca) })
}

// with adds ca, or gives it the later of two marks. Marks that only move
// forward let replicas agree.
func (es entries) with(ca *x509.Certificate, left time.Time) entries {
	i := es.index(ca)
	if i < 0 {
		return append(es, entry{ca: ca, left: left})
	}
	if left.After(es[i].left) {
		es[i].left = left
	}
	return es
}

// equal ignores the order.
func (es entries) equal(others entries) bool {
	return len(es) == len(others) && !slices.ContainsFunc(es, func(e entry) bool {
		i := others.index(e.ca)
		return i < 0 || !others[i].left.Equal(e.left) || others[i].foreign != e.foreign
	})
}
