package rollover

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube"
)

// A pod is one that may have read the cluster's CAs before they changed. Most programs read them once.
type pod struct {
	metav1.ObjectMeta
	owner *metav1.OwnerReference
	// whyKept is set if it is not to be evicted.
	whyKept string
}

func (p pod) String() string { return p.Namespace + "/" + p.Name }

func (p pod) isDaemon() bool { return p.owner.Kind == "DaemonSet" }

func describePods(pods []pod) (lines []string) {
	for _, p := range pods {
		lines = append(lines, strings.TrimSuffix(p.String()+": "+p.whyKept, ": "))
	}
	return lines
}

func mountsRootCA(object *corev1.Pod) bool {
	const name = "kube-root-ca.crt"
	return slices.ContainsFunc(object.Spec.Volumes, func(v corev1.Volume) bool {
		return v.ConfigMap != nil && v.ConfigMap.Name == name ||
			v.Projected != nil && slices.ContainsFunc(v.Projected.Sources, func(s corev1.VolumeProjection) bool { return s.ConfigMap != nil && s.ConfigMap.Name == name })
	})
}

// oldPods returns those that had started by a time. On the way back there are none, since every pod has the old CA.
func (r *Rollover) oldPods(ctx context.Context, since time.Time) (pods []pod, err error) {
	if r.record.Back {
		return nil, nil
	}
	err = persist(ctx, func(ctx context.Context) error {
		pods = nil
		return kube.Pods().On(r.conn, "").Stream("status.phase!=Succeeded,status.phase!=Failed,spec.nodeName!=").Each(ctx, func(object *corev1.Pod) {
			if !mountsRootCA(object) || object.CreationTimestamp.After(since) {
				return
			}
			owner := cmp.Or(metav1.GetControllerOf(object), new(metav1.OwnerReference))
			p := pod{metav1.ObjectMeta{Namespace: object.Namespace, Name: object.Name, UID: object.UID}, owner, ""}
			switch {
			case r.leftOut[object.Spec.NodeName]:
				p.whyKept = "its node is left out"
			case owner.UID == "":
				p.whyKept = "nothing would make it again"
			case owner.Kind == "Job":
				p.whyKept = "its Job would lose its work"
			}
			pods = append(pods, p)
		})
	})
	return pods, err
}
