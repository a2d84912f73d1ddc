{{- if .Values.fleet.enabled }}
{{- $rules := list
  (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "list" "watch"))
  (dict "apiGroups" (list "certificates.k8s.io") "resources" (list "certificatesigningrequests") "verbs" (list "list" "watch")) }}
{{- include "certrotor.serviceAccount" (dict "root" . "component" "fleet") }}
{{- include "certrotor.role" (dict "root" . "component" "fleet" "rules" $rules) }}
{{- include "certrotor.deployment" (dict "root" . "component" "fleet" "args" (concat (list "fleet" "status") .Values.fleet.args) "pod" .Values.fleet) }}
{{- end }}
