# kubeadm probes /livez and /readyz, which etcd 3.4 lacks.
- {op: remove, path: /spec/containers/0/startupProbe}
- {op: remove, path: /spec/containers/0/livenessProbe}
- {op: remove, path: /spec/containers/0/readinessProbe}
