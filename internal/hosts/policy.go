package hosts

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// The admission policies of deploy/hosts. Each has a binding of the same name.
const (
	approvalPolicy   = "certrotor-no-auto-approval"
	revocationPolicy = "certrotor-revoked-hosts"
)

// An admissionObject is the part of a policy or a binding that is read here.
type admissionObject struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		ValidationActions []string `json:"validationActions"`
	} `json:"spec"`
}

func (o *admissionObject) DeepCopyObject() runtime.Object {
	clone := *o
	clone.ObjectMeta, clone.Spec.ValidationActions = *o.DeepCopy(), slices.Clone(o.Spec.ValidationActions)
	return &clone
}

func getAdmission(ctx context.Context, conn *kube.Conn, resource, kind, name string) (*admissionObject, error) {
	t := kube.TypeOf[admissionObject, metav1.List](schema.GroupVersionResource{Group: "admissionregistration.k8s.io", Version: "v1", Resource: resource}, kind)
	t.JSON = true
	object, err := get(ctx, conn, t, "", name)
	if err != nil {
		return nil, fmt.Errorf("%w; run: kubectl apply -k deploy/hosts", err)
	}
	return object, nil
}

// checkPolicy says why an admission policy is not known to be in force.
func checkPolicy(ctx context.Context, conn *kube.Conn, name string) error {
	if _, err := getAdmission(ctx, conn, "validatingadmissionpolicies", "ValidatingAdmissionPolicy", name); err != nil {
		return err
	}
	binding, err := getAdmission(ctx, conn, "validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding", name)
	if err == nil && !slices.Contains(binding.Spec.ValidationActions, "Deny") {
		return fmt.Errorf("the binding %s lacks Deny in its validationActions", name)
	}
	return err
}

// CheckRevocationPolicy says why a revoked host might still write.
func (r *Registry) CheckRevocationPolicy(ctx context.Context) error {
	return checkPolicy(ctx, r.conn, revocationPolicy)
}

// WarnOfBypass logs each time that a policy goes out of force or comes back, until ctx ends.
func WarnOfBypass(ctx context.Context, conn *kube.Conn, log *slog.Logger) {
	policies := []struct {
		name, warning string
		fault         retry.Fault
	}{
		{name: approvalPolicy, warning: "host keys can be bypassed: kube-controller-manager may approve a bootstrap token or a self-renewal"},
		{name: revocationPolicy, warning: "revocation can be bypassed: a revoked host may still write"},
	}
	for {
		pause := 5 * time.Minute
		for i := range policies {
			p := &policies[i]
			err := checkPolicy(ctx, conn, p.name)
			switch {
			case ctx.Err() != nil:
				return
			case err != nil:
				pause = 10 * time.Second
				p.fault.Set(err, func() { log.Warn(p.warning, "error", err) })
			default:
				p.fault.Set(nil, func() { log.Info("the admission policy is in force", "policy", p.name) })
			}
		}
		wallclock.Sleep(ctx, pause)
	}
}
