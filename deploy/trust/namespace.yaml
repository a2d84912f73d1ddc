apiVersion: v1
kind: Namespace
metadata:
  name: certrotor-trust
  labels:
    pod-security.kubernetes.io/enforce: restricted
