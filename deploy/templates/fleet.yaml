{{- if .Values.fleet.enabled }}
{{- $rules := list
  (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "list" "watch"))
  (dict "apiGroups" (list "certificates.k8s.io") "resources" (list "certificatesigningrequests") "verbs" (list "list" "watch"))
  (dict "apiGroups" (list "") "resources" (list "configmaps") "resourceNames" (list "kube-root-ca.crt" "extension-apiserver-authentication") "verbs" (list "list"))
  (dict "apiGroups" (list "discovery.k8s.io") "resources" (list "endpointslices") "resourceNames" (list "kubernetes") "verbs" (list "list"))
  (dict "apiGroups" (list "admissionregistration.k8s.io") "resources" (list "mutatingwebhookconfigurations" "validatingwebhookconfigurations") "verbs" (list "list"))
  (dict "apiGroups" (list "apiextensions.k8s.io") "resources" (list "customresourcedefinitions") "verbs" (list "list"))
  (dict "apiGroups" (list "apiregistration.k8s.io") "resources" (list "apiservices") "verbs" (list "list")) }}
{{- include "certrotor.serviceAccount" (dict "root" . "component" "fleet") }}
{{- include "certrotor.role" (dict "root" . "component" "fleet" "rules" $rules) }}
{{- include "certrotor.deployment" (dict "root" . "component" "fleet" "args" (concat (list "fleet" "status") .Values.fleet.args) "pod" .Values.fleet) }}
{{- end }}
