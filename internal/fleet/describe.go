package fleet

import (
	"cmp"
	"crypto/x509"
	"errors"
	"slices"
	"sort"
	"time"

	"github.com/certrotor/certrotor/manager"
)

func (m *Member) report() Report {
	cas, order := m.trusted(), m.progress.Load()
	// The newest come first, since a very long list is cut.
	slices.SortStableFunc(cas, func(a, b *x509.Certificate) int { return b.NotBefore.Compare(a.NotBefore) })
	r := Report{CAs: cas.keyIDs(), Order: order.ID, Renewing: len(order.remaining(m.serials())) > 0}
	kubeconfigErr := m.Node.Status().KubeconfigErr
	if kubeconfigErr != nil {
		r.CAs = nil // The kubeconfig's readers may lack them, so no gate must open.
	}
	if err := errors.Join(m.CAErr(), kubeconfigErr); err != nil {
		r.Problem = err.Error()
	}
	r.Certificates = describeAll(m.managers(), cas)
	if m.Others != nil {
		r.Certificates = append(r.Certificates, slices.DeleteFunc(describeAll(m.Others(), cas), Certificate.isNodes)...)
	}
	return r
}

// describeAll puts first the certificates that are in trouble, and then those that expire first.
func describeAll(managers map[string]*manager.Manager, cas CAs) (all []Certificate) {
	for name, each := range managers {
		all = append(all, describe(name, each, cas))
	}
	sort.Slice(all, func(i, j int) bool {
		a, b := &all[i], &all[j]
		return cmp.Or(cmp.Compare(b.Problem, a.Problem), cmp.Compare(b.Request, a.Request), a.NotAfter.Compare(b.NotAfter), cmp.Compare(a.Name, b.Name)) < 0
	})
	return all
}

func describe(name string, m *manager.Manager, cas CAs) Certificate {
	pair, s := m.Current(), m.Status()
	c := Certificate{Name: name, State: s.State, Cause: s.Cause, Request: s.Request, Since: s.Since.UTC().Truncate(time.Second)}
	if err := errors.Join(s.KeyErr, s.Err, s.StoreErr); err != nil {
		c.Problem = err.Error()
	}
	if s.Certificate == nil {
		return c
	}
	known := slices.Clone(cas)
	if pair != nil {
		for _, der := range pair.Certificate[1:] {
			if intermediate, err := x509.ParseCertificate(der); err == nil {
				known = append(known, intermediate)
			}
		}
	}
	c.NotAfter, c.RotateAt = s.Certificate.NotAfter.UTC(), s.RotateAt.UTC().Truncate(time.Second)
	c.Issuer, c.IssuerKeys = s.Certificate.Issuer.String(), issuerKeys(s.Certificate, known)
	return c
}
