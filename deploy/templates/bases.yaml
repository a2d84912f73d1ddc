{{- range $option, $files := dict "bootstrap" "bootstrap/*.yaml" "caReader" "ca-reader/*.yaml" "hostKeys" "hosts/*.yaml" }}
{{- if (get $.Values $option).enabled }}
{{- include "certrotor.base" (dict "root" $ "files" $files) }}
{{- end }}
{{- end }}

{{- $api := "admissionregistration.k8s.io/v1" }}
{{- if and .Release.IsUpgrade (not (hasKey .Values.hostKeys "enabled")) }}
{{- if eq .Release.Name (lookup $api "ValidatingAdmissionPolicy" "" "certrotor-no-auto-approval" | dig "metadata" "annotations" "meta.helm.sh/release-name" "") }}
{{- fail "this upgrade would turn host keys off; pass --reset-then-reuse-values, or set hostKeys.enabled to true or false" }}
{{- end }}
{{- end }}

{{- /* An earlier release enforced revocations with these. They stay until "certrotor hosts enforce" has replaced them. */}}
{{- range $kind := list "ValidatingAdmissionPolicy" "ValidatingAdmissionPolicyBinding" }}
{{- $live := lookup $api $kind "" "certrotor-revoked-hosts" }}
{{- if eq $.Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) }}
---
{{ dict "apiVersion" $api "kind" $kind "spec" $live.spec "metadata" (dict "name" $live.metadata.name "annotations" (dict "helm.sh/resource-policy" "keep")) | toYaml }}
{{- end }}
{{- end }}
