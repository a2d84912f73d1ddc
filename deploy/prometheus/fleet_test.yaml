rule_files: [fleet.yaml]
evaluation_interval: 1m
tests:
- name: two replicas see nodes that are stuck for good, and later expire
  interval: 1m
  input_series:
  - {series: 'certrotor_fleet_nodes{instance="a", state="stuck"}', values: 2x30 0x40}
  - {series: 'certrotor_fleet_nodes{instance="b", state="stuck"}', values: 2x30 0x40}
  - {series: 'certrotor_fleet_nodes{instance="a", state="overdue"}', values: 1x30 0x40}
  - {series: 'certrotor_fleet_nodes{instance="a", state="expired"}', values: 0x30 3x40}
  - {series: 'certrotor_fleet_nodes{instance="a", state="silent"}', values: 4x70}
  - {series: 'certrotor_fleet_nodes{instance="a", state="healthy"}', values: 90x70}
  alert_rule_test:
  - {eval_time: 14m, alertname: CertrotorFleetNotRenewing}
  - eval_time: 16m
    alertname: CertrotorFleetNotRenewing
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: "Nodes that are stuck or overdue: 3. Run certrotor fleet status."}
  - {eval_time: 32m, alertname: CertrotorFleetNotRenewing}
  - {eval_time: 30m, alertname: CertrotorFleetExpired}
  - eval_time: 37m
    alertname: CertrotorFleetExpired
    exp_alerts:
    - exp_labels: {state: expired, severity: critical}
      exp_annotations: {summary: "Nodes with an expired certificate: 3. Run certrotor fleet status."}
  - {eval_time: 59m, alertname: CertrotorFleetSilent}
  - eval_time: 61m
    alertname: CertrotorFleetSilent
    exp_alerts:
    - exp_labels: {state: silent, severity: info}
      exp_annotations: {summary: "Nodes with no report: 4. Run their agents with --report, or the exporter with --probe or --selector."}
- name: of two nodes that are due at minute 80 and expire at 100, one renews
  interval: 1m
  input_series:
  - {series: 'certrotor_fleet_node_rotation_timestamp_seconds{instance="a", node="off"}', values: 4800x110}
  - {series: 'certrotor_fleet_node_expiry_timestamp_seconds{instance="a", node="off"}', values: 6000x110}
  - {series: 'certrotor_fleet_node_rotation_timestamp_seconds{instance="a", node="well"}', values: 4800x80 9600x30}
  - {series: 'certrotor_fleet_node_expiry_timestamp_seconds{instance="a", node="well"}', values: 6000x80 10800x30}
  alert_rule_test:
  - {eval_time: 89m, alertname: CertrotorFleetNearExpiry}
  - eval_time: 91m
    alertname: CertrotorFleetNearExpiry
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "Nodes that are halfway from a missed deadline to an expiry: 1. Run certrotor fleet status."}
  - {eval_time: 101m, alertname: CertrotorFleetNearExpiry}
- name: one replica loses the API server, and then the other
  interval: 1m
  input_series:
  - {series: 'certrotor_fleet_watch_healthy{instance="a"}', values: 0x50}
  - {series: 'certrotor_fleet_watch_healthy{instance="b"}', values: 1x20 0x30}
  alert_rule_test:
  - {eval_time: 30m, alertname: CertrotorFleetNotWatched}
  - eval_time: 37m
    alertname: CertrotorFleetNotWatched
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: The exporter cannot read the Nodes. Its /readyz has the cause.}
- name: two replicas see a signing CA near its end
  interval: 1m
  input_series:
  - {series: 'certrotor_fleet_nodes{instance="a", state="degraded"}', values: 2x30}
  - {series: 'certrotor_fleet_node_condition{instance="a", node="n1", type="IssuerValid", reason="CAExpiring", message="CN=ca ends"}', values: 1x30}
  - {series: 'certrotor_fleet_node_condition{instance="b", node="n1", type="IssuerValid", reason="CAExpiring", message="CN=ca ends"}', values: 1x30}
  - {series: 'certrotor_fleet_node_condition{instance="a", node="n2", type="KubeletReady", reason="NotReady", message="off"}', values: 1x30}
  alert_rule_test:
  - {eval_time: 14m, alertname: CertrotorFleetDegraded}
  - eval_time: 16m
    alertname: CertrotorFleetDegraded
    exp_alerts:
    - exp_labels: {state: degraded, severity: warning}
      exp_annotations: {summary: "Nodes that need attention: 2. Run certrotor fleet status."}
  - eval_time: 6m
    alertname: CertrotorFleetCAExpiring
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "Nodes whose signing CA is near its end: 1. CN=ca ends"}
- name: a kubelet is self-signed, and one of two CAs ends soon
  interval: 1m
  input_series:
  - {series: 'certrotor_fleet_self_signed_nodes{instance="a"}', values: 2x70}
  - {series: 'certrotor_fleet_cluster_healthy{instance="a", kind="ca", name="cluster 1"}', values: 0x70}
  - {series: 'certrotor_fleet_cluster_healthy{instance="a", kind="ca", name="cluster 2"}', values: 1x70}
  alert_rule_test:
  - {eval_time: 14m, alertname: CertrotorClusterCertificateEnding}
  - eval_time: 16m
    alertname: CertrotorClusterCertificateEnding
    exp_alerts:
    - exp_labels: {kind: ca, name: cluster 1, severity: warning}
      exp_annotations: {summary: "The ca cluster 1 ends soon, or cannot be checked. Run certrotor fleet status --probe."}
  - eval_time: 61m
    alertname: CertrotorKubeletSelfSigned
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: "Kubelets with a self-signed certificate: 2. Run certrotor adopt on them."}
