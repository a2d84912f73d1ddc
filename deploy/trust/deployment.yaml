apiVersion: apps/v1
kind: Deployment
metadata:
  name: certrotor-trust
  namespace: certrotor-trust
  labels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: trust}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: trust}
  template:
    metadata:
      labels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: trust}
    spec:
      serviceAccountName: certrotor-trust
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      # A Service in this namespace would add CERTROTOR_ variables, which are read as flags.
      enableServiceLinks: false
      # Whoever controls a node that runs this pod can put a CA into its targets.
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
          matchLabels: {app.kubernetes.io/name: certrotor, app.kubernetes.io/component: trust}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: trust
        image: certrotor:latest
        imagePullPolicy: IfNotPresent
        args: [trust, "--metrics-addr=:8080", --log-format=json]
        envFrom:
        - configMapRef: {name: certrotor-trust}
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
        resources:
          requests: {cpu: 10m, memory: 32Mi}
          limits: {memory: 128Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
