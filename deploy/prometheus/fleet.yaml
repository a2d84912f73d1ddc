# For the exporter, certrotor fleet status --metrics-addr. Each rule gives one alert, however many nodes or replicas there are.
groups:
- name: certrotor-fleet
  rules:
  - alert: CertrotorFleetExpired
    expr: max without (instance, pod) (certrotor_fleet_nodes{state="expired"}) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: "Nodes with an expired certificate: {{ $value }}. Run certrotor fleet status."
  - alert: CertrotorFleetNotRenewing
    expr: max without (instance, pod) (sum without (state) (certrotor_fleet_nodes{state=~"stuck|overdue"})) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Nodes that are stuck or overdue: {{ $value }}. Run certrotor fleet status."
  - alert: CertrotorFleetDegraded
    expr: max without (instance, pod) (certrotor_fleet_nodes{state="degraded"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "Nodes that need attention: {{ $value }}. Run certrotor fleet status."
  # The summary has one node's message, which names the CA.
  - alert: CertrotorFleetCAExpiring
    expr: count without (node) (max without (instance, pod, type, reason, message) (certrotor_fleet_node_condition{reason="CAExpiring"})) > 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: >-
        Nodes whose signing CA is near its end: {{ $value }}.
        {{ with query "certrotor_fleet_node_condition{reason='CAExpiring'}" }}{{ . | first | label "message" }}{{ end }}
  # The time from the deadline to the expiry scales with the lifetime, so this holds for hours and for years.
  - alert: CertrotorFleetNearExpiry
    expr: |
      max without (instance, pod) (count without (node) (
        0 < certrotor_fleet_node_expiry_timestamp_seconds - time()
          < (certrotor_fleet_node_expiry_timestamp_seconds - certrotor_fleet_node_rotation_timestamp_seconds) / 2))
    labels: {severity: critical}
    annotations:
      summary: "Nodes that are halfway from a missed deadline to an expiry: {{ $value }}. Run certrotor fleet status."
  - alert: CertrotorClusterCertificateEnding
    expr: max without (instance, pod) (certrotor_fleet_cluster_healthy) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The {{ $labels.kind }} {{ $labels.name }} ends soon, or cannot be checked. Run certrotor fleet status --probe."
  - alert: CertrotorKubeletSelfSigned
    expr: max without (instance, pod) (certrotor_fleet_self_signed_nodes) > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: "Kubelets with a self-signed certificate: {{ $value }}. Run certrotor adopt on them."
  # Only for information, since a plain kubelet is silent too.
  - alert: CertrotorFleetSilent
    expr: max without (instance, pod) (certrotor_fleet_nodes{state="silent"}) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: "Nodes with no report: {{ $value }}. Run their agents with --report, or the exporter with --probe or --selector."
  - alert: CertrotorFleetNotWatched
    expr: max without (instance, pod) (certrotor_fleet_watch_healthy) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The exporter cannot read the Nodes. Its /readyz has the cause.
