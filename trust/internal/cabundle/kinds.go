package cabundle

import (
	"errors"
	"fmt"
	"net/url"
	"slices"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/trust/internal/object"
)

// A Kind is a kind of API object with caBundle fields.
type Kind struct {
	api kube.Type[*object.Object, *object.List]
	// fields returns the caBundles, or why the object cannot take one.
	fields func(*object.Object) ([]field, error)
}

// A field is one caBundle, with its path for a JSON patch.
type field struct {
	path string
	data []byte
	// host is that of the webhook's URL, or empty for a Service.
	host string
}

// KindOf returns the Kind for a target's prefix, such as "crd".
func KindOf(prefix string) (Kind, bool) {
	const admission = "admissionregistration.k8s.io"
	switch prefix {
	case "mutatingwebhook":
		return Kind{object.Partial(admission, "v1", "MutatingWebhookConfiguration"), webhookFields}, true
	case "validatingwebhook":
		return Kind{object.Partial(admission, "v1", "ValidatingWebhookConfiguration"), webhookFields}, true
	case "crd":
		return Kind{object.Partial("apiextensions.k8s.io", "v1", "CustomResourceDefinition"), conversionFields}, true
	case "apiservice":
		return Kind{object.Partial("apiregistration.k8s.io", "v1", "APIService"), apiServiceFields}, true
	}
	return Kind{}, false
}

func webhookFields(o *object.Object) (fields []field, err error) {
	if len(o.Webhooks) == 0 {
		return nil, errors.New("the configuration has no webhooks, so there is no caBundle to set")
	}
	for i, h := range o.Webhooks {
		fields = append(fields, field{fmt.Sprintf("/webhooks/%d/clientConfig/caBundle", i), h.ClientConfig.CABundle, hostOf(h.ClientConfig.URL)})
	}
	return fields, nil
}

func conversionFields(o *object.Object) ([]field, error) {
	if o.Spec.Conversion.Strategy != "Webhook" {
		return nil, errors.New("the CRD has no conversion webhook; it takes a caBundle only if spec.conversion.strategy is Webhook")
	}
	client := o.Spec.Conversion.Webhook.ClientConfig
	return []field{{"/spec/conversion/webhook/clientConfig/caBundle", client.CABundle, hostOf(client.URL)}}, nil
}

func apiServiceFields(o *object.Object) ([]field, error) {
	switch {
	case o.Spec.Service.Name == "":
		return nil, errors.New("the APIService is local; it takes a caBundle only with a spec.service")
	case o.Spec.InsecureSkipTLSVerify:
		return nil, errors.New("the APIService has spec.insecureSkipTLSVerify, which rules out a caBundle; remove that field")
	}
	return []field{{path: "/spec/caBundle", data: o.Spec.CABundle}}, nil
}

func hostOf(address string) string {
	parsed, err := url.Parse(address)
	if err != nil {
		return address
	}
	return parsed.Hostname()
}

// usesSystemRoots reports whether the API server checks the webhook as it would a public site.
func (f field) usesSystemRoots() bool { return f.host != "" && len(f.data) == 0 }

// isThirdParty reports whether f looks like an outside service among the object's own webhooks.
// It has a URL, no webhook with that host is marked as ours, and another has another host.
func (f field) isThirdParty(all []field, isOurs func(field) bool) bool {
	return f.host != "" &&
		slices.ContainsFunc(all, func(other field) bool { return other.host != f.host }) &&
		!slices.ContainsFunc(all, func(other field) bool { return other.host == f.host && isOurs(other) })
}
