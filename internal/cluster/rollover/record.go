package rollover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/cluster/kubeadm"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/jitter"
)

const recordVersion = 1

// A record is what the hosts share. It has no key. The zero record means that there has been no rollover.
type record struct {
	Version int `json:"v"`
	// From and To are key IDs. A rollover that is turned Back has them swapped.
	From        string `json:"from"`
	To          string `json:"to"`
	Back        bool   `json:"back,omitempty"`
	Compromised bool   `json:"compromised,omitempty"`
	// Begun and Retiring are set before the first host changes anything, and before it drops From.
	Begun    bool `json:"begun,omitempty"`
	Retiring bool `json:"retiring,omitempty"`
	// TrustedAt is when every namespace had the bundle that pods must have.
	TrustedAt time.Time `json:"trustedAt,omitzero"`
	// Dropped means that this is the bundle without From.
	Dropped bool `json:"dropped,omitempty"`
	// Done counts the steps that each host has finished.
	Done map[string]int `json:"done"`
	// Evictions has those that are not known to have succeeded, by their pod.
	Evictions map[types.UID]eviction `json:"evictions,omitempty"`
	// Cross is the cross-signed certificate, for a host that joins while it is in use.
	Cross string `json:"-"`
}

var errTurned = errors.New("the rollover has been turned back")

// persist outlasts a restart of the API server, and another host's write.
func persist(ctx context.Context, try func(context.Context) error) error {
	return retry.Loop{Backoff: jitter.Backoff{Min: 100 * time.Millisecond, Max: 2 * time.Second}, If: func(err error) bool {
		// An API server that has just started may not have read its roles yet.
		return retry.IsPassing(err) || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsForbidden(err)
	}}.For(ctx, 4*time.Minute, time.Minute, try)
}

func (r *Rollover) fetch(ctx context.Context) (rec record, object *corev1.ConfigMap, err error) {
	rec.Done, rec.Evictions = map[string]int{}, map[types.UID]eviction{}
	object, err = kube.ConfigMaps().On(r.conn, metav1.NamespaceSystem).Get(ctx, kubeadm.RolloverRecord, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return rec, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: kubeadm.RolloverRecord}}, nil
	} else if err != nil {
		return rec, nil, err
	}
	if err := json.Unmarshal([]byte(object.Data["state"]), &rec); err != nil || rec.Version != recordVersion {
		return rec, nil, fmt.Errorf("the ConfigMap kube-system/%s is damaged, or takes a newer certrotor", object.Name)
	}
	if rec.Cross = object.Data["cross.crt"]; rec.Done == nil {
		rec.Done = map[string]int{}
	}
	return rec, object, nil
}

func (r *Rollover) read(ctx context.Context) (rec record, err error) {
	err = persist(ctx, func(ctx context.Context) (err error) { rec, _, err = r.fetch(ctx); return err })
	return rec, err
}

// change edits the cluster's record, and keeps the result in r. A dry run edits only that copy.
func (r *Rollover) change(ctx context.Context, edit func(*record) error) error {
	if r.DryRun {
		return edit(&r.record)
	}
	return persist(ctx, func(ctx context.Context) error {
		rec, object, err := r.fetch(ctx)
		if err != nil {
			return err
		}
		if err := edit(&rec); err != nil {
			return err
		}
		rec.Version = recordVersion
		state, _ := json.Marshal(rec)
		before, api := object.Data, kube.ConfigMaps().On(r.conn, metav1.NamespaceSystem)
		if object.Data = map[string]string{"state": string(state), "cross.crt": rec.Cross}; object.ResourceVersion == "" {
			_, err = api.Create(ctx, object, metav1.CreateOptions{})
		} else if !maps.Equal(before, object.Data) {
			_, err = api.Update(ctx, object, metav1.UpdateOptions{})
		}
		if err == nil {
			r.record = rec
		}
		return err
	})
}

// update is change for the rollover that r works on.
func (r *Rollover) update(ctx context.Context, edit func(*record) error) error {
	return r.change(ctx, func(rec *record) error {
		if err := r.follow(*rec); err != nil {
			return err
		}
		return edit(rec)
	})
}

// follow fails if the cluster's record is no longer that of r's rollover.
func (r *Rollover) follow(rec record) error {
	switch {
	case rec.To == r.record.To && rec.From == r.record.From:
		return nil
	case rec.Back && rec.To == r.record.From && rec.From == r.record.To:
		r.record = rec
		return errTurned
	}
	return errors.New("the rollover has been called off, or its ConfigMap deleted")
}

// awaitHosts returns once every control-plane host has finished this many steps.
func (r *Rollover) awaitHosts(ctx context.Context, done int) error {
	return r.gate(ctx, 3*r.Timeout, func(ctx context.Context) (waiting []string) {
		hosts, err := r.hosts(ctx)
		if err != nil {
			return []string{err.Error()}
		}
		if err := r.update(ctx, func(rec *record) error {
			waiting = nil
			for _, host := range hosts {
				if theirs, joined := rec.Done[host]; !joined {
					waiting = append(waiting, host+": certrotor rollover has not been run there")
				} else if theirs < done {
					waiting = append(waiting, fmt.Sprintf("%s: it is at step %d", host, theirs+1))
				}
			}
			rec.Begun = rec.Begun || waiting == nil
			return nil
		}); err != nil {
			return []string{err.Error()}
		}
		return waiting
	})
}
