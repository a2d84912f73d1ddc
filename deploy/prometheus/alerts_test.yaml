rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
- name: of two certificates that last 1000 minutes, one rotates at the latest point and one never does
  interval: 1m
  input_series:
  - {series: 'certrotor_certificate_start_timestamp_seconds{instance="stuck", name="serving"}', values: 0x1000}
  - {series: 'certrotor_certificate_rotation_timestamp_seconds{instance="stuck", name="serving"}', values: 48000x1000}
  - {series: 'certrotor_certificate_expiry_timestamp_seconds{instance="stuck", name="serving"}', values: 60000x1000}
  - {series: 'certrotor_certificate_start_timestamp_seconds{instance="well", name="serving"}', values: 0x901 54060x99}
  - {series: 'certrotor_certificate_rotation_timestamp_seconds{instance="well", name="serving"}', values: 54000x901 102000x99}
  - {series: 'certrotor_certificate_expiry_timestamp_seconds{instance="well", name="serving"}', values: 60000x901 114060x99}
  alert_rule_test:
  - {eval_time: 810m, alertname: CertrotorRotationOverdue}
  - eval_time: 920m
    alertname: CertrotorRotationOverdue
    exp_alerts:
    - exp_labels: {instance: stuck, name: serving, severity: warning}
      exp_annotations: {summary: The serving certificate of stuck is overdue. Run certrotor status there.}
  - {eval_time: 901m, alertname: CertrotorCertificateNearExpiry}
  - eval_time: 951m
    alertname: CertrotorCertificateNearExpiry
    exp_alerts:
    - exp_labels: {instance: stuck, name: serving, severity: critical}
      exp_annotations: {summary: The serving certificate of stuck has under 5% of its lifetime left.}
- name: a first request is approved after 30 minutes
  interval: 1m
  input_series:
  - {series: 'certrotor_certificate_pending_seconds{instance="new", name="client"}', values: 0+60x30 0x10}
  - {series: 'certrotor_certificate_valid{instance="new", name="client"}', values: 0x30 1x10}
  alert_rule_test:
  - {eval_time: 14m, alertname: CertrotorRequestPendingTooLong}
  - {eval_time: 14m, alertname: CertrotorNoCertificate}
  - eval_time: 16m
    alertname: CertrotorRequestPendingTooLong
    exp_alerts:
    - exp_labels: {instance: new, name: client, severity: warning}
      exp_annotations: {summary: The client request of new has had no answer for 15 minutes. Run certrotor status there.}
  - eval_time: 16m
    alertname: CertrotorNoCertificate
    exp_alerts:
    - exp_labels: {instance: new, name: client, severity: critical}
      exp_annotations: {summary: new has no valid client certificate. Run certrotor status there.}
  - {eval_time: 32m, alertname: CertrotorRequestPendingTooLong}
  - {eval_time: 32m, alertname: CertrotorNoCertificate}
- name: a hook is given up for good, and a disk is full for ten minutes
  interval: 1m
  input_series:
  - {series: 'certrotor_delivery_healthy{instance="hook"}', values: 0x30}
  - {series: 'certrotor_certificate_store_healthy{instance="disk", name="client"}', values: 0x10 1x20}
  alert_rule_test:
  - eval_time: 16m
    alertname: CertrotorNotDelivered
    exp_alerts:
    - exp_labels: {instance: hook, severity: warning}
      exp_annotations: {summary: hook cannot store a certificate or hand it on. Run certrotor status there.}
- name: some files, sources and targets fail for good, and others for ten minutes
  interval: 1m
  input_series:
  - {series: 'certrotor_reload_healthy{instance="web", name="serving"}', values: 0x30}
  - {series: 'certrotor_reload_healthy{instance="web", name="client-ca"}', values: 0x10 1x20}
  - {series: 'certrotor_trust_source_healthy{instance="node-1", source="file:/gone.crt"}', values: 0x30}
  - {series: 'certrotor_trust_target_healthy{instance="node-1", target="mutatingwebhook:absent"}', values: 0x30}
  - {series: 'certrotor_trust_target_healthy{instance="node-1", target="mutatingwebhook:late"}', values: 0x10 1x20}
  alert_rule_test:
  - {eval_time: 9m, alertname: CertrotorReloadFailing}
  - {eval_time: 9m, alertname: CertrotorTrustFailing}
  - eval_time: 16m
    alertname: CertrotorReloadFailing
    exp_alerts:
    - exp_labels: {instance: web, name: serving, severity: warning}
      exp_annotations: {summary: web cannot use its serving files. Its log has the cause.}
  - eval_time: 16m
    alertname: CertrotorTrustFailing
    exp_alerts:
    - exp_labels: {instance: node-1, source: "file:/gone.crt", severity: warning}
      exp_annotations: {summary: "node-1 cannot sync file:/gone.crt. Its log has the cause."}
    - exp_labels: {instance: node-1, target: "mutatingwebhook:absent", severity: warning}
      exp_annotations: {summary: "node-1 cannot sync mutatingwebhook:absent. Its log has the cause."}
- name: one approver of two is lost, then the other is not ready, and then its pod is gone
  interval: 1m
  input_series:
  - {series: 'certrotor_approver_ready{instance="a"}', values: 1x10 stale}
  - {series: 'certrotor_approver_ready{instance="b"}', values: 1x30 0x30 stale}
  alert_rule_test:
  - {eval_time: 35m, alertname: CertrotorApproverDown}
  - eval_time: 45m
    alertname: CertrotorApproverDown
    exp_alerts: &down
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "No approver is ready, so no node gets a certificate. Check its pods, and their /readyz."}
  - {eval_time: 5h, alertname: CertrotorApproverDown, exp_alerts: *down}
- name: an approver keeps one node waiting, denies one again and again and another once, and sees a clone
  interval: 1m
  input_series:
  - {series: 'certrotor_approver_waiting_requests{reason="ProofMissing"}', values: 1x120}
  - {series: 'certrotor_approver_waiting_requests{reason="NodeNotFound"}', values: 0x10 1x5 0x100}
  - {series: 'certrotor_approver_verdicts_total{verdict="deny", reason="NameNotAllowed"}', values: 0+0.1x120}
  - {series: 'certrotor_approver_verdicts_total{verdict="deny", reason="WrongLifetime"}', values: 0x60 1x60}
  - {series: certrotor_approver_cloned_hosts, values: 0x60 1x60}
  alert_rule_test:
  - {eval_time: 16m, alertname: CertrotorApproverDown}
  - eval_time: 16m
    alertname: CertrotorApproverKeepsNodesWaiting
    exp_alerts:
    - exp_labels: {reason: ProofMissing, severity: warning}
      exp_annotations: {summary: CSRs have waited for 15 minutes with the reason ProofMissing. The approver's log has the nodes and the remedy.}
  - eval_time: 70m
    alertname: CertrotorApproverKeepsDenying
    exp_alerts:
    - exp_labels: {reason: NameNotAllowed, severity: warning}
      exp_annotations: {summary: CSRs have been denied for an hour with the reason NameNotAllowed. The approver's log has the nodes and the remedy.}
  - {eval_time: 50m, alertname: CertrotorHostCloned}
  - eval_time: 70m
    alertname: CertrotorHostCloned
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: Two machines use one host key. Run certrotor hosts list.}
- name: a CA nears its end, a folder is read-only, and a rotation passes
  interval: 1m
  input_series:
  - {series: 'certrotor_agent_condition{instance="a", name="db", type="IssuerValid"}', values: 1x5 0x30}
  - {series: 'certrotor_agent_condition{instance="a", name="db", type="Writable"}', values: 0x35}
  - {series: 'certrotor_agent_condition{instance="a", name="db", type="Current"}', values: 0x35}
  alert_rule_test:
  - {eval_time: 4m, alertname: CertrotorCAExpiring}
  - eval_time: 20m
    alertname: CertrotorCAExpiring
    exp_alerts:
    - exp_labels: {instance: a, name: db, type: IssuerValid, severity: warning}
      exp_annotations: {summary: "The CA of db on a ends within 90 days. Run certrotor status there, which names it."}
  - eval_time: 20m
    alertname: CertrotorNeedsAttention
    exp_alerts:
    - exp_labels: {instance: a, name: db, type: Writable, severity: warning}
      exp_annotations: {summary: The condition Writable of db on a does not hold. Run certrotor status there.}
- name: a signer is down beside a ready approver, and its CA ends
  interval: 1m
  input_series:
  - {series: certrotor_approver_ready, values: 1x30}
  - {series: 'certrotor_approver_ready{signer="a.test/b"}', values: 0x30}
  - {series: 'certrotor_signer_ca_healthy{signer="a.test/b"}', values: 0x30}
  - {series: 'certrotor_signer_ca_expiry_timestamp_seconds{signer="a.test/b"}', values: 86400x30}
  - {series: 'certrotor_signer_ca_expiry_timestamp_seconds{signer="a.test/c"}', values: 31536000x30}
  alert_rule_test:
  - eval_time: 20m
    alertname: CertrotorApproverDown
    exp_alerts:
    - exp_labels: {signer: a.test/b, severity: critical}
      exp_annotations: {summary: "No approver for a.test/b is ready, so no node gets a certificate. Check its pods, and their /readyz."}
  - eval_time: 20m
    alertname: CertrotorSignerCAFailing
    exp_alerts:
    - exp_labels: {signer: a.test/b, severity: warning}
      exp_annotations: {summary: "The signer a.test/b cannot read, renew or publish its CA. Its /readyz has the cause."}
  - eval_time: 20m
    alertname: CertrotorSignerCAExpiring
    exp_alerts:
    - exp_labels: {signer: a.test/b, severity: warning}
      exp_annotations: {summary: The CA of the signer a.test/b ends within 90 days.}
