apiVersion: apps/v1
kind: Deployment
metadata:
  name: certrotor-approver
  namespace: certrotor-system
  labels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: approver}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: approver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: approver}
    spec:
      serviceAccountName: certrotor-approver
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      # A Service in this namespace would add CERTROTOR_ variables, which are read as flags.
      enableServiceLinks: false
      # Whoever controls a node that runs this pod can approve any serving request.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: approver}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: approver
        image: certrotor:latest
        imagePullPolicy: IfNotPresent
        args: [approve, "--metrics-addr=:8080", --log-format=json]
        envFrom:
        - configMapRef: {name: certrotor-approver}
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
        resources:
          requests: {cpu: 20m, memory: 64Mi}
          limits: {memory: 256Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
