package hosts

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
)

type celCheck struct {
	Expression string `json:"expression"`
	Message    string `json:"message"`
	Reason     string `json:"reason"`
}

// An admissionObject is the part of a policy or a binding that is read here.
type admissionObject struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Validations       []celCheck `json:"validations"`
		ValidationActions []string   `json:"validationActions"`
	} `json:"spec"`
}

func (o *admissionObject) DeepCopyObject() runtime.Object {
	clone := *o
	clone.ObjectMeta = *o.DeepCopy()
	clone.Spec.Validations, clone.Spec.ValidationActions = slices.Clone(o.Spec.Validations), slices.Clone(o.Spec.ValidationActions)
	return &clone
}

// admission reads and writes ValidatingAdmissionPolicies, each with a binding of the same name.
type admission struct {
	conn               *kube.Conn
	policies, bindings *kube.Resource[*admissionObject, *metav1.List]
	// readOnly turns each write that is needed into an error.
	readOnly bool
}

const policyKind, bindingKind = "ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"

func newAdmission(conn *kube.Conn) admission {
	client := func(resource, kind string) *kube.Resource[*admissionObject, *metav1.List] {
		t := kube.TypeOf[admissionObject, metav1.List](schema.GroupVersionResource{Group: "admissionregistration.k8s.io", Version: "v1", Resource: resource}, kind)
		t.JSON = true
		return t.On(conn, "")
	}
	return admission{conn: conn, policies: client("validatingadmissionpolicies", policyKind), bindings: client("validatingadmissionpolicybindings", bindingKind)}
}

// read returns a policy, which is empty if it is missing, and whether it is bound to deny.
func (a admission) read(ctx context.Context, name string) (policy *admissionObject, denies bool, err error) {
	policy, policyErr := a.policies.Get(ctx, name, metav1.GetOptions{})
	binding, bindingErr := a.bindings.Get(ctx, name, metav1.GetOptions{})
	return policy, policyErr == nil && slices.Contains(binding.Spec.ValidationActions, "Deny"), cmp.Or(unlessNotFound(policyErr), unlessNotFound(bindingErr))
}

// set makes a policy refuse by validations, or deletes it if there are none, and reports whether it had to write.
// It fails with a conflict if the policy changes after validations was called.
func (a admission) set(ctx context.Context, name, rules string, validations func(live []celCheck) ([]celCheck, error)) (wrote bool, err error) {
	live, denies, err := a.read(ctx, name)
	if err != nil {
		return false, err
	}
	wanted, err := validations(live.Spec.Validations)
	switch {
	case err != nil || slices.Equal(live.Spec.Validations, wanted) && (denies || len(wanted) == 0):
		return false, err
	case a.readOnly:
		return false, fmt.Errorf("the policy %s is missing or out of date", name)
	case len(wanted) == 0:
		return true, unlessNotFound(a.policies.Delete(ctx, name, *metav1.NewRVDeletionPrecondition(live.ResourceVersion)))
	}
	apply := func(client *kube.Resource[*admissionObject, *metav1.List], kind, version, spec string) error {
		text := fmt.Appendf(nil, "apiVersion: admissionregistration.k8s.io/v1\nkind: %s\n"+
			"metadata: {name: %s, labels: {app.kubernetes.io/managed-by: certrotor}%s}\nspec: %s", kind, name, version, spec)
		_, err := client.Patch(ctx, name, types.ApplyPatchType, text, metav1.PatchOptions{FieldManager: "certrotor", Force: new(true)})
		return err
	}
	list, _ := json.Marshal(wanted)
	var version string
	if live.ResourceVersion != "" {
		version = ", resourceVersion: " + strconv.Quote(live.ResourceVersion)
	}
	if err := apply(a.policies, policyKind, version, fmt.Sprintf("%s\n  failurePolicy: Fail\n  validations: %s", rules, list)); err != nil {
		return true, err
	}
	return true, apply(a.bindings, bindingKind, "", "{policyName: "+name+", validationActions: [Deny]}")
}
