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
  # Whoever controls a node that runs this pod can approve CSRs, so it runs on control-plane Nodes only.
  # On a cluster that has none, name Nodes that you trust as much: a nodeSelector or a required nodeAffinity replaces that rule.
  affinity: {}
  tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

# The approver also decides client requests, by each host's key. Read docs/hosts.md first.
hostKeys:
  # Off unless set. Once it is on, an upgrade must say true or false.
  # enabled: true
  firstUse: false
  # Keeps a Node without a pin from renewing its own certificate.
  required: false
  # A pattern for the names of nodes that need no host key, even when required. They may also join with a bootstrap token.
  plainKubelets: ""

# "certrotor sign", for services' certificates. It runs once there is a rule. Read docs/signer.md first.
signer:
  name: example.com/internal
  # Rules, such as '{node}\.db\.example\.com'.
  allowDNS: []
  allowCIDRs: []
  allowURIs: []
  allowCommonNames: []
  allowOrganizations: []
  # The Secret in this namespace with the CA and its key. If it is missing, the signer makes one. The bundle goes to the ConfigMap signer-ca.
  secret: signer-ca
  # Further flags, such as --max-lifetime=7d.
  args: []
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 256Mi}
  nodeSelector: {}
  # As for the approver: control-plane Nodes only, unless you require others.
  affinity: {}
  tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

# Lets bootstrap tokens and nodes get client certificates. kubeadm has arranged that already.
bootstrap:
  enabled: false

# Lets nodes read the cluster's CAs, for "certrotor adopt" and --ca-from.
caReader:
  enabled: true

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
  # As for the approver: control-plane Nodes only, unless you require others.
  affinity: {}
  tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}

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
