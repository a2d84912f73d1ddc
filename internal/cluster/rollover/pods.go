package rollover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

// podPatience is how long a disruption budget may refuse an eviction, and how long the next pod may take.
const podPatience = 2 * time.Minute

// reconnectTime is how long client-go may take to hear that an API server is back.
// It pauses for up to a minute before it watches again, and once more before it lists.
const reconnectTime = 2 * time.Minute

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

// evictOldPods does so only with RestartPods. It returns those that are still there.
func (r *Rollover) evictOldPods(ctx context.Context, daemonsToo bool) ([]pod, error) {
	isEvictable := func(p pod) bool { return p.whyKept == "" && (daemonsToo || !p.isDaemon()) }
	pods, err := r.oldPods(ctx, r.record.TrustedAt)
	if err != nil || !r.RestartPods || !slices.ContainsFunc(pods, isEvictable) {
		return pods, err
	}
	if err := r.inTurn(ctx, func(ctx context.Context) error {
		pods, err := r.oldPods(ctx, r.record.TrustedAt) // Another host may have had its turn.
		if slices.ContainsFunc(pods, func(p pod) bool { return isEvictable(p) && p.isDaemon() }) {
			if err := r.gate(ctx, reconnectTime+r.Timeout, once("kube-proxy", r.apiServersAreSteady)); err != nil {
				return err
			}
		}
		// DaemonSets come first and alone, since a Service does not follow its pods while kube-proxy restarts.
		for _, daemons := range []bool{true, false} {
			r.replaceAll(ctx, slices.DeleteFunc(slices.Clone(pods), func(p pod) bool { return !isEvictable(p) || p.isDaemon() != daemons }))
		}
		return cmp.Or(err, ctx.Err())
	}); err != nil {
		return nil, err
	}
	return r.oldPods(ctx, r.record.TrustedAt)
}

// apiServersAreSteady fails until every kube-proxy has had the time to hear of the last API server that came or went.
// In nftables mode, kube-proxy 1.34 empties the rules of one that stops, and its successor would leave them empty.
func (r *Rollover) apiServersAreSteady(ctx context.Context) error {
	endpoints, err := kube.EndpointSliceMetadata().On(r.conn, metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil {
		return err
	}
	for _, write := range endpoints.ManagedFields {
		if write.Time != nil && time.Since(write.Time.Time) < reconnectTime {
			return fmt.Errorf("it may need until %s to hear that an API server is back", write.Time.Add(reconnectTime).Format(time.TimeOnly))
		}
	}
	return nil
}

// replaceAll takes each owner's pods one by one, and stops for an owner whose pod does not come back.
func (r *Rollover) replaceAll(ctx context.Context, pods []pod) {
	byOwner := map[types.UID][]pod{}
	for _, p := range pods {
		byOwner[p.owner.UID] = append(byOwner[p.owner.UID], p)
	}
	var evicting errgroup.Group
	evicting.SetLimit(8)
	for _, siblings := range byOwner {
		evicting.Go(func() error {
			for _, p := range siblings {
				if err := r.replace(ctx, p); err != nil {
					r.Say("  leaving %s and the other pods of its owner: %v", p, err)
					break
				}
			}
			return nil
		})
	}
	_ = evicting.Wait()
}

// replace evicts a pod, and returns once it is gone and its owner has as many ready ones as before.
func (r *Rollover) replace(ctx context.Context, p pod) error {
	api := kube.Pods().On(r.conn, p.Namespace)
	// starting counts the pods that have been made in place of evicted ones, and are not ready.
	count := func(ctx context.Context) (ready, starting int, isThere bool, err error) {
		err = api.Stream("").Each(ctx, func(object *corev1.Pod) {
			isReady := slices.ContainsFunc(object.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue })
			switch owner := metav1.GetControllerOf(object); {
			case owner == nil || owner.UID != p.owner.UID || object.DeletionTimestamp != nil || object.Status.Phase == corev1.PodFailed:
			case isReady:
				ready++
			case object.CreationTimestamp.After(r.record.TrustedAt):
				starting++
			}
			isThere = isThere || object.UID == p.UID
		})
		return ready, starting, isThere, err
	}
	patiently := func(try func(context.Context) error) error {
		return retry.Loop{Backoff: jitter.Backoff{Min: time.Second, Max: 3 * time.Second}}.For(ctx, min(r.Timeout, podPatience), time.Minute, try)
	}
	var before int
	if err := patiently(func(ctx context.Context) error {
		ready, starting, isThere, err := count(ctx)
		if before = ready; err != nil || !isThere {
			return err
		} else if starting > 0 { // Another host, or an earlier run, has evicted one.
			return errors.New("a new pod of its owner is not ready")
		}
		if err = api.Evict(ctx, p.Name, p.UID); apierrors.IsTooManyRequests(err) {
			return errors.New("its disruption budget allows no eviction")
		}
		return err
	}); err != nil {
		return err
	}
	r.Say("  evicted %s", p)
	isReplaced := func(ctx context.Context) error {
		ready, _, isThere, err := count(ctx)
		if err == nil && (isThere || ready < before) {
			return fmt.Errorf("it is not replaced: %d of %d are ready", ready, before)
		}
		return err
	}
	err := patiently(isReplaced)
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.unreplaced = append(r.unreplaced, once("the evicted pod "+p.String(), isReplaced))
	}
	return err
}
