package rollover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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

// An eviction has succeeded once its pod is gone, and the owner has as many ready pods as before.
type eviction struct {
	Namespace   string    `json:"namespace"`
	Name        string    `json:"name"`
	Owner       types.UID `json:"owner"`
	ReadyBefore int       `json:"readyBefore"`
}

// evictOldPods does so only with RestartPods. It returns those that are still there.
func (r *Rollover) evictOldPods(ctx context.Context, daemonsToo bool) ([]pod, error) {
	isEvictable := func(p pod) bool { return p.whyKept == "" && (daemonsToo || !p.isDaemon()) }
	pods, err := r.oldPods(ctx, r.record.TrustedAt)
	if err != nil || !r.RestartPods || !slices.ContainsFunc(pods, isEvictable) {
		return pods, err
	}
	if err := r.inTurn(ctx, func(ctx context.Context) error {
		if err := r.gate(ctx, reconnectTime+r.Timeout, once("kube-proxy", r.apiServersAreSteady)); err != nil {
			return err
		}
		pods, err := r.oldPods(ctx, r.record.TrustedAt) // Another host may have had its turn.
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
// Until then a Service may not follow its pods. Also, kube-proxy 1.34 in nftables mode empties the rules of an API
// server that stops, and its successor would leave them empty.
func (r *Rollover) apiServersAreSteady(ctx context.Context) error {
	endpoints, err := kube.EndpointSliceMetadata().On(r.conn, metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) { // There is none with --endpoint-reconciler-type=none.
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
			own := *r // An update writes r.record.
			for _, p := range siblings {
				if err := own.replace(ctx, p); err != nil {
					r.Say("  leaving %s and the other pods of its owner: %v", p, err)
					break
				}
			}
			return nil
		})
	}
	_ = evicting.Wait()
}

// replace evicts a pod, unless an earlier eviction from its owner has not succeeded, and waits for the same of this one.
func (r *Rollover) replace(ctx context.Context, p pod) error {
	patiently := func(try func(context.Context) error) error {
		return retry.Loop{Backoff: jitter.Backoff{Min: time.Second, Max: 3 * time.Second}}.For(ctx, min(r.Timeout, podPatience), time.Minute, try)
	}
	hasRecovered := func(ctx context.Context) error {
		if problems := r.checkEvictions(ctx, p.owner.UID); len(problems) > 0 {
			return errors.New(problems[0])
		}
		return nil
	}
	if err := patiently(func(ctx context.Context) error {
		if err := hasRecovered(ctx); err != nil {
			return err
		}
		return r.evict(ctx, p)
	}); err != nil {
		return err
	}
	r.Say("  evicted %s", p)
	return patiently(hasRecovered)
}

// evict writes the record first, so that a kill or a lost answer hides no eviction.
func (r *Rollover) evict(ctx context.Context, p pod) error {
	e := eviction{Namespace: p.Namespace, Name: p.Name, Owner: p.owner.UID}
	ready, starting, object, err := r.countPods(ctx, p.UID, e)
	if e.ReadyBefore = ready; err != nil || object == nil {
		return err
	} else if starting > 0 {
		return errors.New("a new pod of its owner is not ready")
	}
	if err := r.update(ctx, func(rec *record) error { rec.Evictions[p.UID] = e; return nil }); err != nil {
		return err
	}
	if err = kube.Pods().On(r.conn, p.Namespace).Evict(ctx, p.Name, p.UID); apierrors.IsTooManyRequests(err) {
		return cmp.Or(r.forgetEviction(ctx, p.UID), errors.New("its disruption budget allows no eviction"))
	}
	return err
}

func (r *Rollover) forgetEviction(ctx context.Context, uid types.UID) error {
	return r.update(ctx, func(rec *record) error { delete(rec.Evictions, uid); return nil })
}

// countPods counts those of the owner, and returns the pod with this UID if it is there. The starting ones are newer than the bundle, and not ready.
func (r *Rollover) countPods(ctx context.Context, uid types.UID, e eviction) (ready, starting int, found *corev1.Pod, err error) {
	err = kube.Pods().On(r.conn, e.Namespace).Stream("").Each(ctx, func(object *corev1.Pod) {
		isReady := slices.ContainsFunc(object.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue })
		switch owner := metav1.GetControllerOf(object); {
		case owner == nil || owner.UID != e.Owner || object.DeletionTimestamp != nil || object.Status.Phase == corev1.PodFailed:
		case isReady:
			ready++
		case object.CreationTimestamp.After(r.record.TrustedAt):
			starting++
		}
		if object.UID == uid {
			found = object
		}
	})
	return ready, starting, found, err
}

// checkEvictions names those that have not succeeded, of one owner or else of all, and forgets those that have.
func (r *Rollover) checkEvictions(ctx context.Context, owner types.UID) (problems []string) {
	rec, err := r.read(ctx)
	if err != nil {
		return []string{err.Error()}
	}
	for uid, e := range rec.Evictions {
		if owner != "" && e.Owner != owner {
			continue
		}
		ready, _, object, err := r.countPods(ctx, uid, e)
		switch {
		case err != nil, object != nil && object.DeletionTimestamp == nil: // The API server has not taken the eviction.
		case object != nil:
			err = errors.New("it has not ended")
		case ready < e.ReadyBefore:
			err = fmt.Errorf("it is not replaced: %d of %d are ready", ready, e.ReadyBefore)
		default:
			err = r.forgetEviction(ctx, uid)
		}
		if err != nil {
			problems = append(problems, fmt.Sprintf("the evicted pod %s/%s: %v", e.Namespace, e.Name, err))
		}
	}
	slices.Sort(problems)
	return problems
}

// awaitEvictions is the gate for those of any run on any host. An owner that was deleted or scaled down keeps it shut too.
func (r *Rollover) awaitEvictions(ctx context.Context) error {
	if !r.RestartPods {
		return nil
	}
	err := r.gate(ctx, min(r.Timeout, podPatience), func(ctx context.Context) []string { return r.checkEvictions(ctx, "") })
	if errors.Is(err, ErrShut) {
		return fmt.Errorf("%w; mend those workloads, or run this again without --restart-pods to end all the same", err)
	}
	return err
}
