package trust

import (
	"errors"
	"fmt"
)

// A holder is a kind of API object with caBundle fields.
type holder struct {
	kind objectType
	// slots returns the fields, or why the object cannot take a bundle.
	slots func(*object) ([]slot, error)
}

// A slot is one caBundle field, with its path for a JSON patch.
type slot struct {
	path string
	data []byte
}

func holderOf(name string) (holder, bool) {
	const admission = "admissionregistration.k8s.io"
	switch name {
	case "mutatingwebhook":
		return holder{partial(admission, "v1", "MutatingWebhookConfiguration"), webhookSlots}, true
	case "validatingwebhook":
		return holder{partial(admission, "v1", "ValidatingWebhookConfiguration"), webhookSlots}, true
	case "crd":
		return holder{partial("apiextensions.k8s.io", "v1", "CustomResourceDefinition"), conversionSlots}, true
	case "apiservice":
		return holder{partial("apiregistration.k8s.io", "v1", "APIService"), apiServiceSlots}, true
	}
	return holder{}, false
}

func webhookSlots(o *object) (slots []slot, err error) {
	if len(o.Webhooks) == 0 {
		return nil, errors.New("the configuration has no webhooks, so there is no caBundle to set")
	}
	for i, h := range o.Webhooks {
		slots = append(slots, slot{fmt.Sprintf("/webhooks/%d/clientConfig/caBundle", i), h.ClientConfig.CABundle})
	}
	return slots, nil
}

func conversionSlots(o *object) ([]slot, error) {
	if o.Spec.Conversion.Strategy != "Webhook" {
		return nil, errors.New("the CRD has no conversion webhook; it takes a caBundle only if spec.conversion.strategy is Webhook")
	}
	return []slot{{"/spec/conversion/webhook/clientConfig/caBundle", o.Spec.Conversion.Webhook.ClientConfig.CABundle}}, nil
}

func apiServiceSlots(o *object) ([]slot, error) {
	switch {
	case o.Spec.Service.Name == "":
		return nil, errors.New("the APIService is local; it takes a caBundle only with a spec.service")
	case o.Spec.InsecureSkipTLSVerify:
		return nil, errors.New("the APIService has spec.insecureSkipTLSVerify, which rules out a caBundle; remove that field")
	}
	return []slot{{"/spec/caBundle", o.Spec.CABundle}}, nil
}
