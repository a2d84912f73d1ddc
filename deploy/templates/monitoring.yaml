{{- if .Values.alerts.enabled }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "prometheus/*.yaml" }}{{ $groups = concat $groups ($.Files.Get $path | fromYaml).groups }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: certrotor
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.alerts.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: certrotor}
  podMetricsEndpoints:
  - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: certrotor
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.alerts.labels }}
spec:
  groups: {{- toYaml $groups | nindent 2 }}
{{- end }}

{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: certrotor-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.dashboard.labels }}
data: {{- (.Files.Glob "grafana/*.json").AsConfig | nindent 2 }}
{{- end }}
