package hosts

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/names"
	"github.com/certrotor/certrotor/internal/pin"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/internal/wallclock"
)

// The admission policies.
const (
	// approvalPolicy is in deploy/hosts.
	approvalPolicy = "certrotor-no-auto-approval"
	// These two are in no manifest, so that no upgrade or uninstall takes them away.
	revocationPolicy = "certrotor-revocations"
	keepPolicy       = "certrotor-keep-hosts"
	// formerPolicy reads the Secret as a parameter. It fails open, and cuts off names that are free again.
	formerPolicy = "certrotor-revoked-hosts"
)

// policyDelay is how long an API server may take to act on a changed policy.
const policyDelay = time.Second

// What revocationPolicy tells a node.
const (
	revokedMessage = "this host is revoked; see certrotor hosts list"
	earlierMessage = "this certificate is not one that certrotor approve --hosts has seen issued since the name was revoked or removed; see certrotor hosts list --all"
)

// revocationRules hold their list themselves. A parameter would be decoded for everyone's writes, and could not fail closed.
const revocationRules = `
  matchConstraints:
    resourceRules: [{apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*/*"]}]
  matchConditions:
  - {name: node, expression: "request.userInfo.username.startsWith('` + names.NodeUser + `')"}
  variables:
  - {name: host, expression: "request.userInfo.username.substring(size('` + names.NodeUser + `'))"}
  - name: isSuccessor
    expression: >-
      request.userInfo.?extra[?'` + pin.CredentialID + `'].orValue([]).exists(id,
      authorizer.group('certrotor.io').resource(variables.host).namespace('` + pin.Namespace + `').name(id).check('use').allowed())`

const keepRules = `
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ` + pin.Namespace + `}}
    resourceRules: [{apiGroups: [""], apiVersions: ["*"], operations: [DELETE], resources: [namespaces, secrets]}]`

func keepValidations([]celCheck) ([]celCheck, error) {
	return []celCheck{{
		"request.resource.resource == 'secrets' && oldObject.metadata.name != '" + pin.RevocationsName + "'",
		"this holds the pins or the revocations of hosts; to delete them for good, first delete the ValidatingAdmissionPolicyBinding " + keepPolicy, "Forbidden",
	}}, nil
}

func revocationValidations(all pin.Revocations) (list []celCheck) {
	const namesPerExpression = 350 // CEL takes 100,000 characters, and a name has up to 253.
	add := func(applies func(string) bool, unless, message string) {
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(name string) bool { return !applies(name) })
		for chunk := range slices.Chunk(names, namesPerExpression) {
			literal, _ := json.Marshal(chunk)
			list = append(list, celCheck{fmt.Sprintf("!(variables.host in %s)%s", literal, unless), message, "Forbidden"})
		}
	}
	add(all.Blocks, "", revokedMessage)
	add(all.Reuses, " || variables.isSuccessor", earlierMessage)
	return list
}

// enforce brings the policies in line with the Secret, and returns what that holds. It reads both again
// after each write, so commands can run side by side.
func (a admission) enforce(ctx context.Context) (revoked pin.Revocations, err error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	fromSecret := func(live []celCheck) (_ []celCheck, err error) {
		if revoked, err = readRevocations(ctx, a.conn); revoked == nil && err == nil && len(live) > 0 {
			return nil, fmt.Errorf("it refuses hosts, but the Secret %s/%s that lists them is gone; restore that Secret, or lift every revocation with: "+
				"kubectl delete validatingadmissionpolicy %s", pin.Namespace, pin.RevocationsName, revocationPolicy)
		}
		return revocationValidations(revoked), err
	}
	for wrote := true; wrote; {
		loop := retry.OnConflict()
		loop.If, loop.Tries = isOvertaken, 0
		if err := loop.Do(ctx, func() (err error) {
			wrote, err = a.set(ctx, revocationPolicy, revocationRules, fromSecret)
			return err
		}); err != nil {
			return nil, fmt.Errorf("write the policy %s: %w", revocationPolicy, err)
		}
	}
	if _, err := a.set(ctx, keepPolicy, keepRules, keepValidations); err != nil && !isOvertaken(err) {
		return nil, fmt.Errorf("write the policy %s: %w", keepPolicy, err)
	}
	return revoked, a.deleteFormer(ctx)
}

func isOvertaken(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }

// await returns once a node's writes are refused with message, or are no longer refused if that is empty.
func (a admission) await(ctx context.Context, host, message string) error {
	nodes := kube.Nodes().On(a.conn.As(names.NodeUser+host, "system:nodes"), "")
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	answer := "it did not answer"
	for ; ctx.Err() == nil; wallclock.Sleep(ctx, 100*time.Millisecond) {
		_, err := nodes.Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: host}}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		admitted := err == nil || apierrors.IsAlreadyExists(err)
		switch refused := strings.Contains(fmt.Sprint(err), "'"+revocationPolicy+"'"); {
		case message == "" && (admitted || apierrors.IsForbidden(err) && !refused), message != "" && refused && strings.HasSuffix(err.Error(), message):
			return nil
		case admitted:
			answer = "it was admitted; check that the API server runs the admission plugin ValidatingAdmissionPolicy"
		case ctx.Err() == nil:
			answer = err.Error()
		}
	}
	return fmt.Errorf("cannot confirm the policy %s by a dry run as that node: %s", revocationPolicy, answer)
}

// deleteFormer comes after revocationPolicy has taken its place.
func (a admission) deleteFormer(ctx context.Context) error {
	switch former, _, err := a.read(ctx, formerPolicy); {
	case err != nil || former.Name == "":
		return err
	case a.readOnly:
		return fmt.Errorf("the policy %s of an earlier release is still there", formerPolicy)
	}
	wallclock.Sleep(ctx, 2*policyDelay)
	if err := unlessNotFound(a.bindings.Delete(ctx, formerPolicy, metav1.DeleteOptions{})); err != nil {
		return err
	}
	return unlessNotFound(a.policies.Delete(ctx, formerPolicy, metav1.DeleteOptions{}))
}

// Protect puts the policies that no manifest has in force, if they are not.
func Protect(ctx context.Context, conn *kube.Conn) error {
	_, err := newAdmission(conn).enforce(ctx)
	return err
}

// Guard logs each time that a policy goes out of force or comes back, until ctx ends.
// Unless readOnly is set, it mends what [Protect] does, if it has the rights.
func Guard(ctx context.Context, conn *kube.Conn, log *slog.Logger, readOnly bool) error {
	a := newAdmission(conn)
	a.readOnly = readOnly
	changed := latest.NewWakeup()
	var watching sync.WaitGroup
	defer watching.Wait()
	watching.Go(func() {
		for _, err := range pin.RevocationStream(kube.Secrets().On(conn, pin.Namespace)).One(ctx) {
			if err == nil {
				changed.Send()
			}
		}
	})
	var approval, revocation retry.Fault
	for {
		approvalErr := a.checkApproval(ctx)
		_, revocationErr := a.enforce(ctx)
		if ctx.Err() != nil {
			return nil
		}
		report := func(fault *retry.Fault, err error, policy, warning string) {
			if changed := fault.Set(err); changed && err != nil {
				log.Warn(warning, "error", err)
			} else if changed {
				log.Info("the admission policy is in force", "policy", policy)
			}
		}
		report(&approval, approvalErr, approvalPolicy, "host keys can be bypassed: kube-controller-manager may approve a bootstrap token or a self-renewal")
		report(&revocation, revocationErr, revocationPolicy, "revocation can be bypassed; as an administrator, run: certrotor hosts enforce")
		pause := 5 * time.Minute
		if approvalErr != nil || revocationErr != nil {
			pause = max(10*time.Second, retry.After(approvalErr), retry.After(revocationErr))
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		case <-changed:
			wallclock.Sleep(ctx, policyDelay) // A command writes the Secret first, and then the policy.
		}
	}
}

func (a admission) checkApproval(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	_, denies, err := a.read(ctx, approvalPolicy)
	if err == nil && !denies {
		return fmt.Errorf("the policy %s is missing, or has no binding that denies; run: kubectl apply -k deploy/hosts", approvalPolicy)
	}
	return err
}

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
