// Package cabundle keeps a bundle in the caBundle fields of an API object.
package cabundle

import (
	"context"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"net/url"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/kube/object"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust/internal/bundle"
)

// A Target is the caBundle fields of one API object.
type Target struct {
	kind    Kind
	name    string
	api     *kube.Resource[*object.Object, *object.List]
	overlap overlap
	log     *slog.Logger
	// untouched and foreign keep each warning from repeating.
	untouched, foreign retry.Fault
}

// New returns a Target in which a CA stays for period after it has left the bundle.
func New(conn *kube.Conn, kind Kind, name string, period time.Duration, log *slog.Logger) *Target {
	return &Target{kind: kind, name: name, api: kind.api.On(conn, ""), overlap: overlap{period: period, seen: map[string]bool{}}, log: log}
}

// Changes yields at each change of the object, and the errors of its watch.
func (t *Target) Changes(ctx context.Context) iter.Seq[error] {
	return func(yield func(error) bool) {
		for _, err := range t.api.Stream(listwatch.ByName(t.name)).One(ctx) {
			if !yield(err) {
				return
			}
		}
	}
}

// Sync patches the fields that are not right.
func (t *Target) Sync(ctx context.Context, b *bundle.Bundle) (result bundle.Synced, err error) {
	// A conflict means that someone else wrote in between, most often another replica.
	err = retry.OnConflict().Do(ctx, func() (err error) { result, err = t.attempt(ctx, b); return err })
	if apierrors.IsNotFound(err) {
		err = errors.New("the " + t.kind.api.Kind + " does not exist yet")
	}
	return result, err
}

type patchStep struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value string `json:"value"`
}

func (t *Target) attempt(ctx context.Context, b *bundle.Bundle) (bundle.Synced, error) {
	t.overlap.follow(b, time.Now())
	current, err := t.api.Get(ctx, t.name, metav1.GetOptions{})
	if err != nil {
		return bundle.Synced{}, err
	}
	fields, err := t.fields(current)
	if err != nil {
		return bundle.Synced{}, err
	}
	// With the version in it, the patch fails if the webhooks have moved since they were read.
	steps := []patchStep{{"replace", "/metadata/resourceVersion", current.ResourceVersion}}
	var wanted []entries
	now := time.Now()
	for _, f := range fields {
		held, sound := parseEntries(f.data)
		want := t.overlap.want(held, now)
		wanted = append(wanted, want)
		if !sound || !want.equal(held) {
			steps = append(steps, patchStep{"add", f.path, base64.StdEncoding.EncodeToString(want.encode())})
		}
	}
	result := bundle.Synced{Wrote: len(steps) > 1, Due: t.overlap.due(wanted)}
	if i := slices.IndexFunc(fields, field.usesSystemRoots); i >= 0 {
		t.log.Warn("filling the empty caBundle of a webhook with a URL, which used the system's roots; its certificate must now come from the bundle", "host", fields[i].host)
	}
	if result.Wrote {
		if fields, err = t.patch(ctx, steps); err != nil {
			return bundle.Synced{}, err
		}
	}
	t.overlap.remember(wanted)
	t.warnOfForeign(wanted)
	for _, f := range fields {
		held, _ := parseEntries(f.data)
		if slices.ContainsFunc(b.CAs, func(ca *x509.Certificate) bool { return held.index(ca) < 0 }) {
			return bundle.Synced{}, errors.New("the API server stored another caBundle; look for an admission policy that changes it")
		}
		result.Held = append(result.Held, held.certificates())
	}
	return result, nil
}

// fields returns the caBundles to keep, which are at least one.
func (t *Target) fields(o *object.Object) (own []field, err error) {
	all, err := t.kind.fields(o)
	var untouched error
	for _, f := range all {
		switch {
		case !f.isThirdParty(all, t.isOurs):
			own = append(own, f)
		case f.usesSystemRoots():
			untouched = errors.Join(untouched, fmt.Errorf("the webhook at %q has an empty caBundle, so it uses the system's roots; to have it filled, set it to Cg==", f.host))
		default:
			untouched = errors.Join(untouched, fmt.Errorf("the webhook at %q has only CAs that are not from the sources; to have it filled, set its caBundle to Cg==", f.host))
		}
	}
	if len(own) == 0 {
		return nil, errors.Join(err, untouched)
	}
	if t.untouched.IsNew(untouched) {
		t.log.Warn("leaving a webhook alone", "reason", untouched)
	}
	return own, nil
}

// isOurs reports whether f has a placeholder, or a CA from the sources.
func (t *Target) isOurs(f field) bool {
	held, _ := parseEntries(f.data)
	return len(f.data) > 0 && (len(held) == 0 || slices.ContainsFunc(held, t.overlap.owns))
}

func (t *Target) warnOfForeign(bundles []entries) {
	var subjects []string
	for _, e := range slices.Concat(bundles...) {
		if e.foreign {
			subjects = append(subjects, e.ca.Subject.String())
		}
	}
	var found error
	if subjects = slices.Compact(slices.Sorted(slices.Values(subjects))); len(subjects) > 0 {
		found = fmt.Errorf("%q", subjects)
	}
	if t.foreign.IsNew(found) {
		t.log.Warn("keeping CAs that are not from the sources; to drop them, set that caBundle to Cg==", "cas", found)
	}
}

func (t *Target) patch(ctx context.Context, steps []patchStep) ([]field, error) {
	patch, err := json.Marshal(steps)
	if err != nil {
		return nil, err
	}
	stored, err := t.api.Patch(ctx, t.name, types.JSONPatchType, patch, metav1.PatchOptions{FieldManager: "certrotor"})
	if err != nil {
		return nil, err
	}
	return t.fields(stored)
}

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
	kinds := object.WithCABundles()
	switch prefix {
	case "mutatingwebhook":
		return Kind{kinds[0], webhookFields}, true
	case "validatingwebhook":
		return Kind{kinds[1], webhookFields}, true
	case "crd":
		return Kind{kinds[2], conversionFields}, true
	case "apiservice":
		return Kind{kinds[3], apiServiceFields}, true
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
