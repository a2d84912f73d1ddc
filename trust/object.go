package trust

import (
	"bytes"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// An object has the few fields that matter here of each kind that holds a
// bundle. The whole types would bring in two more modules. It is never sent.
type object struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Webhooks          []hook `json:"webhooks"`
	Spec              struct {
		// Of a ClusterTrustBundle.
		TrustBundle string `json:"trustBundle"`
		// Of a CustomResourceDefinition.
		Conversion struct {
			Strategy string `json:"strategy"`
			Webhook  hook   `json:"webhook"`
		} `json:"conversion"`
		// Of an APIService.
		Service struct {
			Name string `json:"name"`
		} `json:"service"`
		InsecureSkipTLSVerify bool   `json:"insecureSkipTLSVerify"`
		CABundle              []byte `json:"caBundle"`
	} `json:"spec"`
}

type hook struct {
	ClientConfig struct {
		CABundle []byte `json:"caBundle"`
	} `json:"clientConfig"`
}

func (h hook) clone() hook {
	h.ClientConfig.CABundle = bytes.Clone(h.ClientConfig.CABundle)
	return h
}

func (o *object) DeepCopyObject() runtime.Object {
	clone := *o
	clone.ObjectMeta, clone.Webhooks = *o.DeepCopy(), nil
	for _, h := range o.Webhooks {
		clone.Webhooks = append(clone.Webhooks, h.clone())
	}
	clone.Spec.Conversion.Webhook, clone.Spec.CABundle = o.Spec.Conversion.Webhook.clone(), bytes.Clone(o.Spec.CABundle)
	return &clone
}

type objectList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []object `json:"items"`
}

func (l *objectList) DeepCopyObject() runtime.Object {
	clone := objectList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: slices.Clone(l.Items)}
	for i := range clone.Items {
		clone.Items[i] = *l.Items[i].DeepCopyObject().(*object)
	}
	return &clone
}

type (
	objectType   = kube.Type[*object, *objectList]
	objectStream = listwatch.Stream[*object, *objectList]
)

func partial(group, version, kind string) objectType {
	t := typeOf[object, objectList](schema.GroupVersion{Group: group, Version: version}, kind)
	t.JSON = true
	return t
}

func configMaps() kube.Type[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return typeOf[corev1.ConfigMap, corev1.ConfigMapList](corev1.SchemeGroupVersion, "ConfigMap")
}

func secrets() kube.Type[*corev1.Secret, *corev1.SecretList] {
	return typeOf[corev1.Secret, corev1.SecretList](corev1.SchemeGroupVersion, "Secret")
}

type pointerTo[T any] interface {
	*T
	runtime.Object
}

func typeOf[T, L any, PT pointerTo[T], PL pointerTo[L]](version schema.GroupVersion, kind string) kube.Type[PT, PL] {
	return kube.Type[PT, PL]{
		Resource: version.WithResource(strings.ToLower(kind) + "s"), Kind: kind,
		New: func() PT { return new(T) }, NewList: func() PL { return new(L) },
	}
}

func resource[T, L runtime.Object](b *builder, kind kube.Type[T, L], namespace string) (*kube.Resource[T, L], error) {
	conn, err := b.connect()
	if err != nil {
		return nil, err
	}
	return kind.On(conn, namespace)
}
