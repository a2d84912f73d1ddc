apiVersion: v1
kind: Namespace
metadata:
  name: certrotor-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
