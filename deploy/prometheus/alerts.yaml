groups:
- name: certrotor
  rules:
  - alert: CertrotorRotationOverdue
    expr: time() > certrotor_certificate_rotation_timestamp_seconds
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The {{ $labels.name }} certificate of {{ $labels.instance }} is overdue. Run certrotor status there.
  # By default a certificate is replaced with a tenth of its lifetime left, at the latest.
  - alert: CertrotorCertificateNearExpiry
    expr: |
      certrotor_certificate_expiry_timestamp_seconds - time()
        < 0.05 * (certrotor_certificate_expiry_timestamp_seconds - certrotor_certificate_start_timestamp_seconds)
    labels: {severity: critical}
    annotations:
      summary: The {{ $labels.name }} certificate of {{ $labels.instance }} has under 5% of its lifetime left.
  - alert: CertrotorRequestPendingTooLong
    expr: certrotor_certificate_pending_seconds > 15 * 60
    labels: {severity: warning}
    annotations:
      summary: The {{ $labels.name }} request of {{ $labels.instance }} has had no answer for 15 minutes. Run certrotor status there.
  # A node whose requests are all denied has neither an expiry nor a pending request.
  - alert: CertrotorNoCertificate
    expr: certrotor_certificate_valid == 0
    for: 15m
    labels: {severity: critical}
    annotations:
      summary: "{{ $labels.instance }} has no valid {{ $labels.name }} certificate. Run certrotor status there."
  # The certificate in memory is valid, so no other rule sees these.
  - alert: CertrotorNotDelivered
    expr: certrotor_certificate_store_healthy == 0 or certrotor_delivery_healthy == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.instance }} cannot store a certificate or hand it on. Run certrotor status there."
  # The last good content stays in use, so nothing fails until it expires.
  - alert: CertrotorReloadFailing
    expr: certrotor_reload_healthy == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.instance }} cannot use its {{ $labels.name }} files. Its log has the cause."
  - alert: CertrotorTrustFailing
    expr: certrotor_trust_source_healthy == 0 or certrotor_trust_target_healthy == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.instance }} cannot sync {{ or $labels.source $labels.target }}. Its log has the cause."
  # Pods that are gone leave no series, so this looks back for them.
  - alert: CertrotorApproverDown
    expr: max by (signer) (max_over_time(certrotor_approver_ready[7d])) * 0 unless max by (signer) (certrotor_approver_ready) == 1
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: No approver{{ with $labels.signer }} for {{ . }}{{ end }} is ready, so no node gets a certificate. Check its pods, and their /readyz.
  - alert: CertrotorApproverKeepsNodesWaiting
    expr: max by (reason) (certrotor_approver_waiting_requests) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: CSRs have waited for 15 minutes with the reason {{ $labels.reason }}. The approver's log has the nodes and the remedy.
  # A kubelet that is denied asks again, so it has no CSR that waits. One denial is routine under --max-lifetime.
  - alert: CertrotorApproverKeepsDenying
    expr: sum by (reason) (increase(certrotor_approver_verdicts_total{verdict="deny"}[20m])) > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: CSRs have been denied for an hour with the reason {{ $labels.reason }}. The approver's log has the nodes and the remedy.
  - alert: CertrotorSignerCAFailing
    expr: min by (signer) (certrotor_signer_ca_healthy) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The signer {{ $labels.signer }} cannot read, renew or publish its CA. Its /readyz has the cause.
  # A CA that the signer has made is replaced with half a year left.
  - alert: CertrotorSignerCAExpiring
    expr: max by (signer) (certrotor_signer_ca_expiry_timestamp_seconds > 0) - time() < 90 * 86400
    labels: {severity: warning}
    annotations:
      summary: The CA of the signer {{ $labels.signer }} ends within 90 days.
  - alert: CertrotorHostCloned
    expr: max(certrotor_approver_cloned_hosts) > 0
    labels: {severity: critical}
    annotations:
      summary: Two machines use one host key. Run certrotor hosts list.
  - alert: CertrotorCAExpiring
    expr: certrotor_agent_condition{type="IssuerValid"} == 0
    labels: {severity: warning}
    annotations:
      summary: The CA of {{ $labels.name }} on {{ $labels.instance }} ends within 90 days. Run certrotor status there, which names it.
  - alert: CertrotorNeedsAttention
    expr: certrotor_agent_condition{type=~"Opened|Writable|SoleWriter|KubeconfigWritten|KubeletCurrent|ControlPlaneCurrent"} == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The condition {{ $labels.type }} of {{ $labels.name }} on {{ $labels.instance }} does not hold. Run certrotor status there.
