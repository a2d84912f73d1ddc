package trust

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"iter"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// A caBundleTarget is every caBundle field of one API object.
type caBundleTarget struct {
	holder
	name   string
	api    *kube.Resource[*object, *objectList]
	ledger ledger
}

func newCABundleTarget(b *builder, h holder, name string) (target, error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	api, err := resource(b, h.kind, "")
	return &caBundleTarget{holder: h, name: name, api: api, ledger: ledger{overlap: b.overlap}}, err
}

func (t *caBundleTarget) changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for _, err := range (objectStream{API: t.api, FieldSelector: listwatch.ByName(t.name)}).One(ctx) {
			if !yield(err) {
				return
			}
		}
	}
}

func (t *caBundleTarget) sync(ctx context.Context, b *bundle) (result outcome, err error) {
	// A conflict means that someone else wrote in between, most often another replica.
	for range 5 {
		if result, err = t.attempt(ctx, b); !apierrors.IsConflict(err) {
			break
		}
	}
	if apierrors.IsNotFound(err) {
		err = errors.New("the " + t.kind.Kind + " does not exist yet")
	}
	return result, err
}

type patchStep struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value"`
}

func (t *caBundleTarget) attempt(ctx context.Context, b *bundle) (outcome, error) {
	t.ledger.follow(b, time.Now())
	current, err := t.api.Get(ctx, t.name, metav1.GetOptions{})
	if err != nil {
		return outcome{}, err
	}
	slots, err := t.slots(current)
	if err != nil {
		return outcome{}, err
	}
	// With the version in it, the patch fails if the webhooks have moved since they were read.
	steps := []patchStep{{"replace", "/metadata/resourceVersion", current.ResourceVersion}}
	var wanted []entries
	now := time.Now()
	for _, s := range slots {
		held, sound := parseEntries(s.data)
		want := t.ledger.want(held, now)
		if wanted = append(wanted, want); !sound || !want.equal(held) {
			steps = append(steps, patchStep{"add", s.path, base64.StdEncoding.EncodeToString(want.encode())})
		}
	}
	result := outcome{wrote: len(steps) > 1, due: t.ledger.due(wanted)}
	if result.wrote {
		if slots, err = t.patch(ctx, steps); err != nil {
			return outcome{}, err
		}
	}
	t.ledger.remember(wanted)
	for _, s := range slots {
		held, _ := parseEntries(s.data)
		for _, ca := range b.cas {
			if held.index(ca) < 0 {
				return outcome{}, errors.New("the API server stored another caBundle; look for an admission policy that changes it")
			}
		}
		result.held = append(result.held, held)
	}
	return result, nil
}

func (t *caBundleTarget) patch(ctx context.Context, steps []patchStep) ([]slot, error) {
	patch, err := json.Marshal(steps)
	if err != nil {
		return nil, err
	}
	stored, err := t.api.Patch(ctx, t.name, types.JSONPatchType, patch, metav1.PatchOptions{FieldManager: "certrotor"})
	if err != nil {
		return nil, err
	}
	return t.slots(stored)
}
