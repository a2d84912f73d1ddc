package trust

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kube/object"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
	"github.com/certrotor/certrotor/trust/internal/localfile"
)

type keyedObject interface {
	comparable
	listwatch.Object
}

// A keyedKind is ConfigMaps or Secrets.
type keyedKind[T keyedObject, L listwatch.List] struct {
	kube.Type[T, L]
	get func(object T, key string) ([]byte, bool)
	// with returns an object that has just one key.
	with func(meta metav1.ObjectMeta, key string, value []byte) T
}

func configMapKeys() keyedKind[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return keyedKind[*corev1.ConfigMap, *corev1.ConfigMapList]{
		Type: kube.ConfigMaps(),
		get: func(configMap *corev1.ConfigMap, key string) ([]byte, bool) {
			if text, found := configMap.Data[key]; found {
				return []byte(text), true
			}
			data, found := configMap.BinaryData[key]
			return data, found
		},
		with: func(meta metav1.ObjectMeta, key string, value []byte) *corev1.ConfigMap {
			return &corev1.ConfigMap{ObjectMeta: meta, Data: map[string]string{key: string(value)}}
		},
	}
}

func secretKeys() keyedKind[*corev1.Secret, *corev1.SecretList] {
	return keyedKind[*corev1.Secret, *corev1.SecretList]{
		Type: kube.Secrets(),
		get: func(secret *corev1.Secret, key string) ([]byte, bool) {
			data, found := secret.Data[key]
			return data, found
		},
		with: func(meta metav1.ObjectMeta, key string, value []byte) *corev1.Secret {
			return &corev1.Secret{ObjectMeta: meta, Data: map[string][]byte{key: value}}
		},
	}
}

// An objectKey is one key of a ConfigMap or a Secret, as a source or a target.
type objectKey[T keyedObject, L listwatch.List] struct {
	keyedKind[T, L]
	api       *kube.Resource[T, L]
	name, key string
	// synced means that the key has held a bundle of ours in this run.
	synced bool
}

func newObjectKey[T keyedObject, L listwatch.List](b *builder, kind keyedKind[T, L], place string) (*objectKey[T, L], error) {
	parts := strings.Split(place, "/")
	if len(parts) != 3 || slices.Contains(parts, "") || len(validation.IsConfigMapKey(parts[2])) > 0 {
		return nil, fmt.Errorf("write it as %s:NAMESPACE/NAME/KEY", strings.ToLower(kind.Kind))
	}
	if err := cmp.Or(object.CheckName(parts[0]), object.CheckName(parts[1])); err != nil {
		return nil, err
	}
	conn, err := b.connect()
	if err != nil {
		return nil, err
	}
	return &objectKey[T, L]{keyedKind: kind, api: kind.On(conn, parts[0]), name: parts[1], key: parts[2]}, nil
}

func newKeySource[T keyedObject, L listwatch.List](b *builder, kind keyedKind[T, L], place string) (source, error) {
	k, err := newObjectKey(b, kind, place)
	return k.follow, err
}

func newKeyTarget[T keyedObject, L listwatch.List](b *builder, kind keyedKind[T, L], name Target) (target, error) {
	if slices.ContainsFunc(b.config.Sources, func(source Source) bool { return strings.EqualFold(string(source), string(name)) }) {
		return nil, errors.New("it is also a source, so no CA could ever leave it; write to another key")
	}
	_, place, _ := strings.Cut(string(name), ":")
	return newObjectKey(b, kind, place)
}

func (k *objectKey[T, L]) follow(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
	return func(yield func(*bundle.Bundle, error) bool) {
		for current, err := range k.api.Stream(listwatch.ByName(k.name)).One(ctx) {
			var next *bundle.Bundle
			if err == nil {
				next, err = k.parse(current)
			}
			if !yield(next, err) {
				return
			}
		}
	}
}

func (k *objectKey[T, L]) parse(current T) (*bundle.Bundle, error) {
	var absent T
	if current == absent {
		return nil, errors.New("the " + k.Kind + " does not exist")
	}
	data, found := k.get(current, k.key)
	if !found {
		return nil, fmt.Errorf("the %s has no key %q", k.Kind, k.key)
	}
	return bundle.Parse(data)
}

func (k *objectKey[T, L]) Changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for _, err := range k.api.Stream(listwatch.ByName(k.name)).One(ctx) {
			if !yield(err) {
				return
			}
		}
	}
}

// Sync makes the object if it is missing, and leaves its other keys alone.
func (k *objectKey[T, L]) Sync(ctx context.Context, b *bundle.Bundle) (result bundle.Synced, err error) {
	err = retry.OnConflict().Do(ctx, func() error {
		current, err := k.api.Get(ctx, k.name, metav1.GetOptions{})
		if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
		old, _ := k.get(current, k.key)
		if bytes.Equal(old, b.Text) {
			return nil
		}
		if err := localfile.CheckReplaceable(old, nil, b, k.synced); err != nil {
			return err
		}
		// A manager for each key keeps one target from removing another's.
		next := k.with(metav1.ObjectMeta{Name: k.name, ResourceVersion: current.GetResourceVersion()}, k.key, b.Text)
		_, err = k.api.Apply(ctx, next, fmt.Sprintf("certrotor-trust/%.100s", k.key), true)
		result.Wrote = err == nil
		return err
	})
	k.synced = k.synced || err == nil
	return result, err
}
