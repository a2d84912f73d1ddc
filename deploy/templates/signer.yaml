{{- $signer := .Values.signer }}
{{- $rules := list }}
{{- range $value, $flag := dict "allowDNS" "dns" "allowCIDRs" "cidr" "allowURIs" "uri" "allowCommonNames" "common-name" "allowOrganizations" "organization" }}
{{- range get $signer $value }}{{ $rules = append $rules (printf "--allow-%s=%s" $flag .) }}{{ end }}
{{- end }}

{{- if $rules }}
{{- $namespace := .Release.Namespace }}
{{- $args := list "sign" (print "--signer=" $signer.name) (printf "--ca=secret:%s/%s" $namespace $signer.secret) (printf "--publish=configmap:%s/signer-ca/ca.crt" $namespace) }}
{{- $group := list "certificates.k8s.io" }}
{{- $clusterRules := list
  (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "list" "watch"))
  (dict "apiGroups" $group "resources" (list "certificatesigningrequests") "verbs" (list "list" "watch"))
  (dict "apiGroups" $group "resources" (list "certificatesigningrequests/approval" "certificatesigningrequests/status") "verbs" (list "update"))
  (dict "apiGroups" $group "resources" (list "signers") "resourceNames" (list $signer.name) "verbs" (list "approve" "sign")) }}
{{- /* It creates both by server-side apply, which a rule with a name can allow. */}}
{{- $ownRules := list
  (dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (list $signer.secret) "verbs" (list "list" "watch" "create" "patch" "update"))
  (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "signer-ca") "verbs" (list "get" "list" "watch" "create" "patch")) }}
{{- include "certrotor.serviceAccount" (dict "root" . "component" "signer") }}
{{- include "certrotor.role" (dict "root" . "component" "signer" "rules" $clusterRules) }}
{{- include "certrotor.role" (dict "root" . "component" "signer" "rules" $ownRules "namespace" $namespace) }}
{{- include "certrotor.deployment" (dict "root" . "component" "signer" "args" (concat $args $rules $signer.args) "pod" $signer "privileged" true) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "certrotor:signer-ca-reader", namespace: {{ quote $namespace }}}
rules:
- {apiGroups: [""], resources: [configmaps], resourceNames: [signer-ca], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "certrotor:signer-ca-reader", namespace: {{ quote $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "certrotor:signer-ca-reader"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:serviceaccounts"}
{{- end }}

{{- if or $rules .Values.trust.jobs }}
---
# Whoever may create a Secret could make it a token of any service account in its namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: certrotor-plain-secrets}
spec:
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}
  matchConditions:
  - name: ours
    expression: request.userInfo.username.matches('^system:serviceaccount:{{ .Release.Namespace }}:certrotor-(signer$|trust-)')
  validations:
  - expression: object.type in ['Opaque', 'kubernetes.io/tls']
    message: certrotor makes only Opaque and TLS Secrets
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: certrotor-plain-secrets}
spec: {policyName: certrotor-plain-secrets, validationActions: [Deny]}
{{- end }}
