package node

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/manager"
)

// A nodeReading has the Node, or why it is not known, or neither if it does not exist.
type nodeReading struct {
	object  *corev1.Node
	unknown error
}

// Object returns the Node object from the node's own watch, or nil if it does
// not exist or has not been read. The caller must not modify it.
func (n *Node) Object() *corev1.Node { return n.object.Load().object }

// ObjectChanged returns a channel that is closed when [Node.Object] next changes.
func (n *Node) ObjectChanged() <-chan struct{} { return n.object.Changed() }

// forgetObject keeps the serving manager from asking for addresses that may be out of date.
func (n *Node) forgetObject(why error) {
	n.object.Store(&nodeReading{unknown: why})
	n.updateStatus(func(s *Status) { s.WatchErr = why })
}

func (n *Node) notRead() error {
	if n.clientReady() != nil {
		return fmt.Errorf("reading the Node %s takes a client certificate", n.config.Name)
	}
	return fmt.Errorf("the Node %s has not been read yet", n.config.Name)
}

// keepWatching watches the Node whenever there are credentials to do so. It does
// so without a serving certificate too: its requests are what finds a rebuilt cluster.
func (n *Node) keepWatching(ctx context.Context) {
	for ctx.Err() == nil {
		pair, used := n.ownCertificate(), n.api.endpoint.Load()
		n.forgetObject(n.notRead())
		n.retry()
		watchCtx, cancel := context.WithCancel(ctx)
		var watching sync.WaitGroup
		if pair != nil || n.client == nil {
			watching.Go(func() { n.watch(watchCtx) })
		}
		n.awaitRestart(ctx, pair, used)
		cancel()
		watching.Wait()
	}
}

// awaitRestart returns when a watch that began with pair and used has to begin
// again. One that works outlives the credentials and the CAs that it began with.
func (n *Node) awaitRestart(ctx context.Context, pair *tls.Certificate, used *endpoint) {
	for range latest.Changes(ctx, changed(n.client), n.api.endpoint.Changed) {
		if newPair, next := n.ownCertificate(), n.api.endpoint.Load(); newPair != pair || next.config != used.config {
			// A busy server is no less so for new credentials, so its back-offs go on.
			err := n.Status().WatchErr
			if err != nil && !retry.IsBusy(err) || n.client != nil && newPair == nil || !next.SameAddress(used.File) {
				return
			}
			if pair, used = newPair, next; err == nil {
				n.retry()
			}
		}
	}
}

func (n *Node) retry() {
	for _, m := range []*manager.Manager{n.client, n.serving} {
		if m != nil {
			m.Retry()
		}
	}
}

func (n *Node) watch(ctx context.Context) {
	var fault retry.Fault
	failures := 0
	for object, err := range n.api.nodes.Stream(listwatch.ByName(n.config.Name)).One(ctx) {
		unread := n.object.Load().unknown != nil
		if err != nil {
			err = fmt.Errorf("cannot read the Node %s: %w", n.config.Name, err)
		}
		if err == nil || unread {
			n.object.Store(&nodeReading{object, err})
		}
		if !retry.Same(err, n.Status().WatchErr) {
			n.updateStatus(func(s *Status) { s.WatchErr = err })
		}
		// The end of an outage ends the managers' back-offs too. A list that gets past
		// a rate limit is no such end, and neither is one between two failed watches.
		if err == nil && failures > 1 && !retry.IsBusy(fault.Err()) {
			n.retry()
		}
		if failures++; err == nil {
			failures = 0
		}
		if changed := fault.Set(err); changed && err != nil {
			n.config.Logger.Warn("will try again", "error", err)
		} else if changed {
			n.config.Logger.Info("the Node can be read again")
		}
	}
}

// Addresses picks names from Node.status.addresses. The zero value takes them all.
type Addresses struct {
	// Types, if any, are the only types to take, in any letter case.
	Types []corev1.NodeAddressType
	// CIDRs, if any, hold the only IPs to take. They do not restrict DNS names.
	CIDRs []netip.Prefix
	// Extra are DNS names and IPs to add, whatever the Node says.
	Extra []string
}

func addressTypes() []corev1.NodeAddressType {
	return []corev1.NodeAddressType{corev1.NodeHostName, corev1.NodeInternalIP, corev1.NodeExternalIP, corev1.NodeInternalDNS, corev1.NodeExternalDNS}
}

func hasType(types []corev1.NodeAddressType, kind corev1.NodeAddressType) bool {
	return slices.ContainsFunc(types, func(t corev1.NodeAddressType) bool { return strings.EqualFold(string(t), string(kind)) })
}

func (a Addresses) validate() error {
	for _, kind := range a.Types {
		if !hasType(addressTypes(), kind) {
			return fmt.Errorf("address type %q is unknown; use one of %s", kind, addressTypes())
		}
	}
	for _, cidr := range a.CIDRs {
		if !cidr.IsValid() || cidr.Addr().Is4In6() {
			return fmt.Errorf("CIDR %s can hold no address; write it like 10.0.0.0/8 or fd00::/8", cidr)
		}
	}
	for _, text := range a.Extra {
		if _, err := names.ParseAddress(text); err != nil {
			return fmt.Errorf("the extra name %q: %w", text, err)
		}
	}
	return nil
}

// pick returns the addresses to ask for, and says which ones are unusable.
func (a Addresses) pick(status []corev1.NodeAddress) (picked []names.Address, unusable []string) {
	for _, entry := range status {
		if strings.TrimSpace(entry.Address) == "" || len(a.Types) > 0 && !hasType(a.Types, entry.Type) {
			continue
		}
		address, err := parseEntry(entry)
		inCIDR := func(cidr netip.Prefix) bool { return cidr.Contains(address.IP) }
		if err != nil {
			unusable = append(unusable, fmt.Sprintf("%q: %v", entry.Address, err))
		} else if address.DNS != "" || len(a.CIDRs) == 0 || slices.ContainsFunc(a.CIDRs, inCIDR) {
			picked = append(picked, address)
		}
	}
	return picked, unusable
}

func parseEntry(entry corev1.NodeAddress) (names.Address, error) {
	address, err := names.ParseAddress(entry.Address)
	switch {
	case !hasType(addressTypes(), entry.Type):
		return address, fmt.Errorf("the type %q is unknown", entry.Type)
	case address.DNS != "" && hasType([]corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP}, entry.Type):
		return address, errors.New("listed as an IP address, but not one")
	}
	return address, err
}

func (c Config) servingTemplate(picked []names.Address) csr.Template {
	for _, text := range c.Addresses.Extra {
		address, _ := names.ParseAddress(text)
		picked = append(picked, address)
	}
	template := csr.Template{Subject: c.subject()}
	for _, address := range picked {
		if address.IP.IsValid() {
			template.IPAddresses = append(template.IPAddresses, address.IP.AsSlice())
		} else {
			template.DNSNames = append(template.DNSNames, address.DNS)
		}
	}
	return template
}

// An addressFollower turns states of the Node into templates. A heartbeat goes no further.
type addressFollower struct {
	config  Config
	serving *manager.Manager
	// last is the latest template's names, or the reason for having none.
	last     string
	unusable []string
	// renewing is the latest certificate that needed replacing while the Node had no address.
	renewing *x509.Certificate
}

func (n *Node) followAddresses(ctx context.Context) {
	f := addressFollower{config: n.config, serving: n.serving}
	for range latest.Changes(ctx, n.object.Changed, n.serving.StatusChanged) {
		f.apply(f.template(n.object.Load()))
	}
}

func (f *addressFollower) apply(template csr.Template, none error) {
	next := fmt.Sprint(template.Names(), none)
	if next == f.last {
		return
	}
	f.last = next
	if none == nil {
		none = f.serving.SetTemplate(template)
	}
	if none != nil {
		f.serving.ClearTemplate(none)
	}
}

// template returns the names to ask for, or why there are none.
func (f *addressFollower) template(reading *nodeReading) (csr.Template, error) {
	if reading.unknown != nil {
		return csr.Template{}, reading.unknown
	}
	var status []corev1.NodeAddress
	why := fmt.Errorf("the Node %s does not exist", f.config.Name)
	if reading.object != nil {
		status, why = reading.object.Status.Addresses, fmt.Errorf("the Node %s has no address to ask for", f.config.Name)
	}
	picked, unusable := f.config.Addresses.pick(status)
	for _, problem := range unusable {
		if !slices.Contains(f.unusable, problem) {
			f.config.Logger.Warn("leaving an address out", "address", problem)
		}
	}
	f.unusable = unusable

	template := f.config.servingTemplate(picked)
	wanted := names.Set(template.Names()).Alternative()
	if len(picked) > 0 || len(wanted) > 0 && !f.wouldLose(wanted) {
		return template, nil
	}
	// With no address, the names that the certificate has are the best that is known.
	serving := f.serving.Status()
	needed := slices.Contains([]manager.Reason{manager.Due, manager.Forced, manager.Expired, manager.Rejected}, serving.Reason)
	if needed && nodeOf(serving.Certificate) == f.config.Name {
		f.renewing = serving.Certificate
	}
	if f.renewing == nil || !f.renewing.Equal(serving.Certificate) {
		return csr.Template{}, why
	}
	template.DNSNames, template.IPAddresses = append(template.DNSNames, f.renewing.DNSNames...), append(template.IPAddresses, f.renewing.IPAddresses...)
	return template, nil
}

// wouldLose reports whether the certificate has a name beyond these. An empty
// list is a Node that is starting, so extra names alone do not replace it.
func (f *addressFollower) wouldLose(wanted names.Set) bool {
	cert := f.serving.Status().Certificate
	return cert != nil && len(names.Of(cert).Alternative().Without(wanted)) > 0
}
