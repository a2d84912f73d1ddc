{{- $approver := .Values.approver }}
{{- $hostKeys := .Values.hostKeys }}
{{- if and $hostKeys.enabled (not $approver.enabled) }}
{{- fail "hostKeys.enabled needs approver.enabled: nothing else would approve a host's client certificate" }}
{{- else if and (or $hostKeys.firstUse $hostKeys.required $hostKeys.plainKubelets) (not $hostKeys.enabled) }}
{{- fail "hostKeys.firstUse, hostKeys.required or hostKeys.plainKubelets needs hostKeys.enabled" }}
{{- end }}

{{- if $approver.enabled }}
{{- if not $approver.allowCIDRs }}
{{- fail "set approver.allowCIDRs to the ranges of your nodes' IPs, as in --set 'approver.allowCIDRs={10.0.0.0/16}'" }}
{{- end }}
{{- $args := list "approve" }}
{{- range $approver.allowCIDRs }}{{ $args = append $args (print "--allow-cidr=" .) }}{{ end }}
{{- range $approver.allowDNS }}{{ $args = append $args (print "--allow-dns=" .) }}{{ end }}
{{- if $hostKeys.enabled }}{{ $args = append $args "--hosts" }}{{ end }}
{{- if $hostKeys.firstUse }}{{ $args = append $args "--first-use" }}{{ end }}
{{- if $hostKeys.required }}{{ $args = append $args "--require-host-keys" }}{{ end }}
{{- with $hostKeys.plainKubelets }}{{ $args = append $args (print "--plain-kubelets=" .) }}{{ end }}
{{- include "certrotor.base" (dict "root" . "files" "approver/rbac.yaml") }}
{{- include "certrotor.deployment" (dict "root" . "component" "approver" "args" (concat $args $approver.args) "pod" $approver "privileged" true) }}
{{- end }}
