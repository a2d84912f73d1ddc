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
