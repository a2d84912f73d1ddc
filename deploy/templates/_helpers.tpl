{{/* The objects of the kustomize bases that match .files, with the approver in the release's namespace. */}}
{{- define "certrotor.base" }}
{{- range $path, $_ := .root.Files.Glob .files }}
{{- range regexSplit "(?m)^---\\s*$" ($.root.Files.Get $path) -1 }}
{{- $object := replace "certrotor-system" $.root.Release.Namespace . | fromYaml }}
{{- /* The pins, the revocations and the token that every host holds outlast the release. */}}
{{- if and (has $object.kind (list "Namespace" "ServiceAccount" "Secret")) (hasPrefix "hosts/" $path) }}
{{- $object = merge $object (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}

{{- define "certrotor.image" }}
{{- if not (and .repository (or .tag .digest)) }}
{{- fail "set image.repository, and image.tag or image.digest, to where you pushed the result of \"make image\"" }}
{{- end }}
{{- .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}

{{/* A ClusterRole with .rules, or a Role if there is a .namespace, bound to the ServiceAccount of .component. */}}
{{- define "certrotor.role" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" (print "certrotor:" .component) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- toYaml .rules | nindent 0 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
- {kind: ServiceAccount, name: certrotor-{{ .component }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}

{{- define "certrotor.serviceAccount" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: certrotor-{{ .component }}, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}

{{/* A Deployment of .component that runs certrotor with .args. Its section of the values is .pod.
A .privileged one runs on control-plane Nodes, unless .pod requires others. */}}
{{- define "certrotor.deployment" }}
{{- $labels := dict "app.kubernetes.io/name" "certrotor" "app.kubernetes.io/component" .component | toJson }}
{{- $image := .root.Values.image }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: certrotor-{{ .component }}
  namespace: {{ quote .root.Release.Namespace }}
  labels: {{ $labels }}
spec:
  replicas: {{ dig "replicas" 1 .pod }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: certrotor-{{ .component }}
      priorityClassName: system-cluster-critical
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (.pod.nodeSelector | default dict) | toJson }}
      {{- /* A Service in this namespace would add CERTROTOR_ variables, which are read as flags. */}}
      enableServiceLinks: false
      {{- $affinity := deepCopy (.pod.affinity | default dict) }}
      {{- if and .privileged (not .pod.nodeSelector) (not (dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "" $affinity)) }}
      {{- $term := dict "matchExpressions" (list (dict "key" "node-role.kubernetes.io/control-plane" "operator" "Exists")) }}
      {{- $affinity = merge $affinity (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (list $term)))) }}
      {{- end }}
      {{- with $affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .pod.tolerations }}
      tolerations: {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- with $image.pullSecrets }}
      imagePullSecrets:
      {{- range . }}
      - name: {{ quote . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{ $labels }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: {{ splitList "-" .component | first }}
        image: {{ include "certrotor.image" $image | quote }}
        imagePullPolicy: {{ $image.pullPolicy }}
        args: {{- concat .args (list "--metrics-addr=:8080" "--log-format=json") | toYaml | nindent 8 }}
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
        resources: {{ toJson .pod.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
{{- end }}
