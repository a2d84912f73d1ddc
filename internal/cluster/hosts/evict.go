package hosts

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// evictionTimeout allows for finalizers.
const evictionTimeout = 30 * time.Second

// An Eviction is what was taken from a host, and what it could reach until then. The lists hold NAMESPACE/NAME, sorted.
type Eviction struct {
	// CutOff means that the host's writes are refused.
	CutOff                         bool
	HadNode, WasControlPlane       bool
	Pods, Secrets, ServiceAccounts []string
}

// evict deletes a Node and the pods that are bound to it, until there are none. A node
// reads a Secret for as long as such a pod names it, and no admission policy sees a read.
func evict(ctx context.Context, conn *kube.Conn, host string) (e Eviction, err error) {
	e.CutOff = true
	for deadline, sweeps := time.Now().Add(evictionTimeout), 0; ; sweeps++ {
		found, err := e.sweep(ctx, conn, host)
		switch {
		case err != nil:
			return e, fmt.Errorf("delete the Node %s and its pods: %w", host, err)
		case len(found) == 0 && sweeps > 0:
			return e, nil
		case time.Now().After(deadline):
			return e, fmt.Errorf("%s can still read the Secrets of its pods, since a finalizer holds or a controller makes again: %s", host, strings.Join(found, ", "))
		}
		// Another API server may have admitted the host's writes for a moment longer.
		wallclock.Sleep(ctx, policyDelay)
	}
}

// sweep returns what it found to delete. The Node goes first, so that no new pod is scheduled to it.
func (e *Eviction) sweep(ctx context.Context, conn *kube.Conn, host string) (found []string, err error) {
	nodes := kube.NodeMetadata().On(conn, "")
	var pods []*corev1.Pod
	if err := kube.Pods().On(conn, "").Stream("spec.nodeName="+host).Each(ctx, func(pod *corev1.Pod) { pods = append(pods, pod) }); err != nil {
		return nil, err
	}
	for _, pod := range pods {
		if err := e.note(ctx, conn, pod); err != nil {
			return nil, err
		}
	}
	switch node, err := nodes.Get(ctx, host, metav1.GetOptions{}); {
	case err == nil:
		_, e.WasControlPlane = node.Labels["node-role.kubernetes.io/control-plane"]
		e.HadNode, found = true, append(found, "Node "+host)
		if err := remove(ctx, conn, kube.Nodes(), "", host); err != nil {
			return nil, err
		}
	case !apierrors.IsNotFound(err):
		return nil, err
	}
	for _, pod := range pods {
		found = append(found, "pod "+pod.Namespace+"/"+pod.Name)
		if err := remove(ctx, conn, kube.Pods(), pod.Namespace, pod.Name); err != nil {
			return nil, err
		}
	}
	return found, nil
}

// note follows the references by which the Node authorizer lets a node read a Secret.
func (e *Eviction) note(ctx context.Context, conn *kube.Conn, pod *corev1.Pod) error {
	add(&e.Pods, pod.Namespace, pod.Name)
	add(&e.ServiceAccounts, pod.Namespace, pod.Spec.ServiceAccountName)
	for _, name := range podSecrets(pod.Spec) {
		add(&e.Secrets, pod.Namespace, name)
	}
	for _, volume := range pod.Spec.Volumes {
		claimName := pod.Name + "-" + volume.Name
		if claim := volume.PersistentVolumeClaim; claim != nil {
			claimName = claim.ClaimName
		} else if volume.Ephemeral == nil {
			continue
		}
		var bound *corev1.PersistentVolume
		claim, err := get(ctx, conn, kube.Claims(), pod.Namespace, claimName)
		if err == nil && claim.Spec.VolumeName != "" {
			bound, err = get(ctx, conn, kube.Volumes(), "", claim.Spec.VolumeName)
		}
		if err := unlessNotFound(err); err != nil {
			return err
		} else if bound != nil {
			for _, ref := range volumeSecrets(bound.Spec.PersistentVolumeSource) {
				add(&e.Secrets, cmp.Or(ref.Namespace, pod.Namespace), ref.Name)
			}
		}
	}
	return nil
}

func add(list *[]string, namespace, name string) {
	if i, found := slices.BinarySearch(*list, namespace+"/"+name); name != "" && !found {
		*list = slices.Insert(*list, i, namespace+"/"+name)
	}
}

// or returns what p points to, or the zero value.
func or[T any](p *T) T { return *cmp.Or(p, new(T)) }

// podSecrets may return empty names.
func podSecrets(spec corev1.PodSpec) (names []string) {
	for _, ref := range spec.ImagePullSecrets {
		names = append(names, ref.Name)
	}
	containers := slices.Concat(spec.InitContainers, spec.Containers)
	for _, c := range spec.EphemeralContainers {
		containers = append(containers, corev1.Container(c.EphemeralContainerCommon))
	}
	for _, c := range containers {
		for _, from := range c.EnvFrom {
			names = append(names, or(from.SecretRef).Name)
		}
		for _, variable := range c.Env {
			names = append(names, or(or(variable.ValueFrom).SecretKeyRef).Name)
		}
	}
	for _, v := range spec.Volumes {
		names = append(names, or(v.Secret).SecretName, or(v.AzureFile).SecretName)
		for _, source := range or(v.Projected).Sources {
			names = append(names, or(source.Secret).Name)
		}
		for _, ref := range []*corev1.LocalObjectReference{
			or(v.CSI).NodePublishSecretRef, or(v.CephFS).SecretRef, or(v.Cinder).SecretRef, or(v.FlexVolume).SecretRef,
			or(v.ISCSI).SecretRef, or(v.RBD).SecretRef, or(v.ScaleIO).SecretRef, or(v.StorageOS).SecretRef,
		} {
			names = append(names, or(ref).Name)
		}
	}
	return names
}

// volumeSecrets may return empty references.
func volumeSecrets(v corev1.PersistentVolumeSource) (refs []corev1.SecretReference) {
	csi, azure, storageOS := or(v.CSI), or(v.AzureFile), or(or(v.StorageOS).SecretRef)
	for _, ref := range []*corev1.SecretReference{
		csi.NodeStageSecretRef, csi.NodePublishSecretRef, csi.NodeExpandSecretRef, or(v.CephFS).SecretRef, or(v.Cinder).SecretRef,
		or(v.FlexVolume).SecretRef, or(v.ISCSI).SecretRef, or(v.RBD).SecretRef, or(v.ScaleIO).SecretRef,
		{Name: azure.SecretName, Namespace: or(azure.SecretNamespace)}, {Name: storageOS.Name, Namespace: storageOS.Namespace},
	} {
		refs = append(refs, or(ref))
	}
	return refs
}

// remove does not wait for a kubelet to confirm, since that of a revoked host cannot.
func remove[T listwatch.Object, L listwatch.List](ctx context.Context, conn *kube.Conn, kind kube.Type[T, L], namespace, name string) error {
	return unlessNotFound(kind.On(conn, namespace).Delete(ctx, name, *metav1.NewDeleteOptions(0)))
}

// namesInUse returns the names that have a Node, or a pod that is bound to them.
func namesInUse(ctx context.Context, conn *kube.Conn) (map[string]bool, error) {
	names := map[string]bool{}
	nodesErr := kube.NodeMetadata().On(conn, "").Stream("").Each(ctx, func(node *metav1.PartialObjectMetadata) { names[node.Name] = true })
	podsErr := kube.Pods().On(conn, "").Stream("").Each(ctx, func(pod *corev1.Pod) { names[pod.Spec.NodeName] = true })
	return names, cmp.Or(nodesErr, podsErr)
}
