# Where you pushed the result of "make image". Give a tag or a digest.
image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

approver:
  enabled: true
  # The ranges of your nodes' IPs. Required.
  allowCIDRs: []
  # Patterns for the nodes' DNS names.
  allowDNS: ["{node}"]
  # Further flags of "certrotor approve", such as --dry-run.
  args: []
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  # Whoever controls a node that runs this pod can approve requests.
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

# The approver also decides client requests, by each host's key. Read docs/hosts.md first.
hostKeys:
  enabled: false
  firstUse: false
  # A pattern for the names of nodes that may renew with no host key. Any other kubelet no longer can.
  plainKubelets: ""

# Lets bootstrap tokens and nodes get client certificates. kubeadm has arranged that already.
bootstrap:
  enabled: false

# Lets nodes read the cluster's CAs, for --ca-from.
caReader:
  enabled: false

trust:
  # Each job is a Deployment of "certrotor trust" that may touch only what it names:
  #   shop:
  #     from: [secret:shop/webhook-tls/ca.crt]
  #     to: [validatingwebhook:shop]
  #     args: [--overlap=2h]
  jobs: {}
  replicas: 2
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 128Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []

# "certrotor fleet status" as an exporter.
fleet:
  enabled: false
  args: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []

# A PodMonitor and a PrometheusRule. They need the Prometheus Operator, which may select them by label.
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
