{{- $resources := dict
  "mutatingwebhook" (list "admissionregistration.k8s.io" "mutatingwebhookconfigurations")
  "validatingwebhook" (list "admissionregistration.k8s.io" "validatingwebhookconfigurations")
  "crd" (list "apiextensions.k8s.io" "customresourcedefinitions")
  "apiservice" (list "apiregistration.k8s.io" "apiservices") }}

{{- range $name, $job := .Values.trust.jobs }}
{{- $component := print "trust-" $name }}
{{- $args := list "trust" }}
{{- $clusterRules := list }}
{{- $rulesByNamespace := dict }}

{{- range $job.from }}
{{- $args = append $args (print "--from=" .) }}
{{- $source := splitn ":" 2 . }}
{{- if eq $source._0 "clustertrustbundle" }}
{{- $clusterRules = append $clusterRules (dict "apiGroups" (list "certificates.k8s.io") "resources" (list "clustertrustbundles") "verbs" (list "list" "watch")) }}
{{- else }}
{{- $path := split "/" $source._1 }}
{{- $rule := dict "apiGroups" (list "") "resources" (list (print $source._0 "s")) "resourceNames" (list $path._1) "verbs" (list "list" "watch") }}
{{- $_ := set $rulesByNamespace $path._0 (append (dig $path._0 list $rulesByNamespace) $rule) }}
{{- end }}
{{- end }}

{{- range $job.to }}
{{- $args = append $args (print "--to=" .) }}
{{- $target := splitn ":" 2 . }}
{{- if has $target._0 (list "configmap" "secret") }}
{{- $path := split "/" $target._1 }}
{{- $rule := dict "apiGroups" (list "") "resources" (list (print $target._0 "s")) "resourceNames" (list $path._1) "verbs" (list "get" "list" "watch" "create" "patch") }}
{{- $_ := set $rulesByNamespace $path._0 (append (dig $path._0 list $rulesByNamespace) $rule) }}
{{- else }}
{{- $resource := get $resources $target._0 }}
{{- $clusterRules = append $clusterRules (dict "apiGroups" (initial $resource) "resources" (rest $resource) "resourceNames" (list $target._1) "verbs" (list "get" "list" "watch" "patch")) }}
{{- end }}
{{- end }}

{{- include "certrotor.serviceAccount" (dict "root" $ "component" $component) }}
{{- include "certrotor.role" (dict "root" $ "component" $component "rules" $clusterRules) }}
{{- range $namespace, $rules := $rulesByNamespace }}
{{- include "certrotor.role" (dict "root" $ "component" $component "rules" $rules "namespace" $namespace) }}
{{- end }}
{{- include "certrotor.deployment" (dict "root" $ "component" $component "args" (concat $args ($job.args | default list)) "pod" $.Values.trust "privileged" true) }}
{{- end }}

{{- if .Values.trust.jobs }}
---
{{ .Files.Get "trust/policy.yaml" | replace "certrotor-cabundle-only" "certrotor-jobs-cabundle-only" | replace ":certrotor-trust:certrotor-trust" (printf ":%s:certrotor-trust-" .Release.Namespace) }}
{{- end }}
