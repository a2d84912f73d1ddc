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

	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/trust/internal/bundle"
	"github.com/certrotor/certrotor/trust/internal/object"
)

// A source yields what it holds or why that is of no use: at the start, and
// then whenever that may have changed, until ctx ends.
type source func(ctx context.Context) iter.Seq2[*bundle.Bundle, error]

func fileSource(path string) source {
	return func(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
		return func(yield func(*bundle.Bundle, error) bool) {
			var last *bundle.Bundle
			for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, path) {
				data, err := pemfile.ReadFile(path)
				if err == nil && (last == nil || !bytes.Equal(data, last.Text)) {
					last, err = bundle.Parse(data)
				}
				if !yield(last, err) {
					return
				}
			}
		}
	}
}

type keyedObject interface {
	comparable
	listwatch.Object
}

// newKeySource follows one key of a ConfigMap or a Secret.
func newKeySource[T keyedObject, L listwatch.List](
	b *builder, kind kube.Type[T, L], place string, value func(object T, key string) ([]byte, bool),
) (source, error) {
	parts := strings.Split(place, "/")
	if len(parts) != 3 || slices.Contains(parts, "") {
		return nil, fmt.Errorf("write it as %s:NAMESPACE/NAME/KEY", strings.ToLower(kind.Kind))
	}
	namespace, name, key := parts[0], parts[1], parts[2]
	if err := cmp.Or(object.CheckName(namespace), object.CheckName(name)); err != nil {
		return nil, err
	}
	api, err := resource(b, kind, namespace)
	if err != nil {
		return nil, err
	}
	read := func(current T) (*bundle.Bundle, error) {
		var absent T
		if current == absent {
			return nil, errors.New("the " + kind.Kind + " does not exist")
		}
		data, found := value(current, key)
		if !found {
			return nil, fmt.Errorf("the %s has no key %q", kind.Kind, key)
		}
		return bundle.Parse(data)
	}
	return func(ctx context.Context) iter.Seq2[*bundle.Bundle, error] {
		return func(yield func(*bundle.Bundle, error) bool) {
			for current, err := range (listwatch.Stream[T, L]{API: api, FieldSelector: listwatch.ByName(name)}).One(ctx) {
				var next *bundle.Bundle
				if err == nil {
					next, err = read(current)
				}
				if !yield(next, err) {
					return
				}
			}
		}
	}, nil
}

func configMapValue(configMap *corev1.ConfigMap, key string) ([]byte, bool) {
	if text, found := configMap.Data[key]; found {
		return []byte(text), true
	}
	data, found := configMap.BinaryData[key]
	return data, found
}

func secretValue(secret *corev1.Secret, key string) ([]byte, bool) {
	data, found := secret.Data[key]
	return data, found
}
