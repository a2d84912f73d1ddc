package node

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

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
}

// update takes nil for a Node that does not exist.
func (f *addressFollower) update(object *corev1.Node) {
	var status []corev1.NodeAddress
	why := fmt.Errorf("the Node %s does not exist", f.config.Name)
	if object != nil {
		status, why = object.Status.Addresses, fmt.Errorf("the Node %s has no address to ask for", f.config.Name)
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
	if len(picked) == 0 && (len(wanted) == 0 || f.wouldLose(wanted)) {
		if f.last != why.Error() {
			f.serving.ClearTemplate(why)
		}
		f.last = why.Error()
	} else if f.last != wanted.String() {
		if err := f.serving.SetTemplate(template); err != nil {
			f.serving.ClearTemplate(err)
		}
		f.last = wanted.String()
	}
}

// wouldLose reports whether the certificate has a name beyond these. An empty
// list is a Node that is starting, so extra names alone do not replace it.
func (f *addressFollower) wouldLose(wanted names.Set) bool {
	current := f.serving.Current()
	return current != nil && len(names.Of(current.Leaf).Alternative().Without(wanted)) > 0
}
