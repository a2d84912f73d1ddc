# Holds the pins and the revocations. Whoever can write here can admit a host. "certrotor hosts" adds
# a policy that refuses its deletion. Run no pod in it, since a node may read what its pods mount.
apiVersion: v1
kind: Namespace
metadata:
  name: certrotor-hosts
  labels:
    pod-security.kubernetes.io/enforce: restricted
