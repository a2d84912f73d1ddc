// Package object describes API objects of which only a few fields are read.
package object

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

// An Object has the few fields that matter here of each such kind.
// The whole types would bring in two more modules. It is never sent.
type Object struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Webhooks          []hook `json:"webhooks"`
	// Of an EndpointSlice.
	Endpoints []endpoint `json:"endpoints"`
	Ports     []port     `json:"ports"`
	Spec      struct {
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

type endpoint struct {
	Addresses []string `json:"addresses"`
}

type port struct {
	Port int `json:"port"`
}

// WithCABundles returns the kinds that have caBundle fields: mutating and validating webhooks, CRDs and APIServices.
func WithCABundles() [4]kube.Type[*Object, *List] {
	const admission = "admissionregistration.k8s.io"
	return [...]kube.Type[*Object, *List]{
		Partial(admission, "v1", "MutatingWebhookConfiguration"), Partial(admission, "v1", "ValidatingWebhookConfiguration"),
		Partial("apiextensions.k8s.io", "v1", "CustomResourceDefinition"), Partial("apiregistration.k8s.io", "v1", "APIService"),
	}
}

// CABundles returns those fields. Some are empty.
func (o *Object) CABundles() [][]byte {
	all := [][]byte{o.Spec.CABundle, o.Spec.Conversion.Webhook.ClientConfig.CABundle}
	for _, h := range o.Webhooks {
		all = append(all, h.ClientConfig.CABundle)
	}
	return all
}

type hook struct {
	ClientConfig struct {
		URL      string `json:"url"`
		CABundle []byte `json:"caBundle"`
	} `json:"clientConfig"`
}

func (h hook) clone() hook {
	h.ClientConfig.CABundle = bytes.Clone(h.ClientConfig.CABundle)
	return h
}

// DeepCopyObject implements [runtime.Object].
func (o *Object) DeepCopyObject() runtime.Object {
	clone := *o
	clone.ObjectMeta, clone.Webhooks, clone.Endpoints, clone.Ports = *o.DeepCopy(), nil, nil, slices.Clone(o.Ports)
	for _, e := range o.Endpoints {
		clone.Endpoints = append(clone.Endpoints, endpoint{slices.Clone(e.Addresses)})
	}
	for _, h := range o.Webhooks {
		clone.Webhooks = append(clone.Webhooks, h.clone())
	}
	clone.Spec.Conversion.Webhook, clone.Spec.CABundle = o.Spec.Conversion.Webhook.clone(), bytes.Clone(o.Spec.CABundle)
	return &clone
}

// A List is a page of Objects.
type List struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Object `json:"items"`
}

// DeepCopyObject implements [runtime.Object].
func (l *List) DeepCopyObject() runtime.Object {
	clone := List{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy(), Items: slices.Clone(l.Items)}
	for i := range clone.Items {
		clone.Items[i] = *l.Items[i].DeepCopyObject().(*Object)
	}
	return &clone
}

// A Stream follows Objects.
type Stream = listwatch.Stream[*Object, *List]

// Partial describes a kind that is read as an Object.
func Partial(group, version, kind string) kube.Type[*Object, *List] {
	t := kube.TypeOf[Object, List](schema.GroupVersionResource{Group: group, Version: version, Resource: strings.ToLower(kind) + "s"}, kind)
	t.JSON = true
	return t
}

// CheckName keeps a name to one segment of an API path.
func CheckName(name string) error {
	if name == "" {
		return errors.New("the name is missing")
	}
	if problems := rest.IsValidPathSegmentName(name); problems != nil {
		return fmt.Errorf("the name %s", problems[0])
	}
	return nil
}
