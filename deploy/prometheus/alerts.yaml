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
