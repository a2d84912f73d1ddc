# RBAC cannot limit "patch" to a field. This lets the trust job change caBundle, and nothing else.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: certrotor-cabundle-only
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [admissionregistration.k8s.io, apiextensions.k8s.io, apiregistration.k8s.io]
      apiVersions: ["*"]
      operations: [UPDATE]
      resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations, customresourcedefinitions, apiservices]
  matchConditions:
  - name: trust-job
    expression: request.userInfo.username.startsWith('system:serviceaccount:certrotor-trust:certrotor-trust')
  variables:
  - {name: both, expression: "[dyn(object), dyn(oldObject)]"}
  - {name: webhooks, expression: "variables.both.map(o, o.?webhooks.orValue([]))"}
  # Each map on the way to a caBundle, in its new and its old form.
  - name: pairs
    expression: >-
      [dyn(variables.both),
      dyn(variables.both.map(o, o.metadata)),
      dyn(variables.both.map(o, o.?spec.orValue({}))),
      dyn(variables.both.map(o, o.?spec.?conversion.orValue({}))),
      dyn(variables.both.map(o, o.?spec.?conversion.?webhook.orValue({}))),
      dyn(variables.both.map(o, o.?spec.?conversion.?webhook.?clientConfig.orValue({})))] +
      variables.webhooks[0].map(w, dyn(variables.webhooks.map(all, all.filter(x, x.name == w.name)[0]))) +
      variables.webhooks[0].map(w, dyn(variables.webhooks.map(all, all.filter(x, x.name == w.name)[0].clientConfig)))
  validations:
  - expression: >-
      variables.webhooks[0].map(w, w.name) == variables.webhooks[1].map(w, w.name) &&
      variables.pairs.all(pair, pair.all(one, one.all(key,
      key in ['caBundle', 'generation', 'managedFields', 'metadata', 'spec', 'conversion', 'webhook', 'webhooks', 'clientConfig'] ||
      key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key])))
    reason: Forbidden
    message: the trust job may change only caBundle
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: certrotor-cabundle-only
spec:
  policyName: certrotor-cabundle-only
  validationActions: [Deny]
