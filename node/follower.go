package node

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/manager"
)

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
	for f := (addressFollower{config: n.config, serving: n.serving}); ctx.Err() == nil; {
		objectChanged, statusChanged := n.object.Changed(), n.serving.StatusChanged()
		f.apply(f.template(n.object.Load()))
		select {
		case <-ctx.Done():
		case <-objectChanged:
		case <-statusChanged:
		}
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
