# Lets nodes follow a CA with "certrotor trust". Without it, a node may read
# only the ConfigMaps that its pods mount.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: certrotor:ca-reader
  namespace: kube-system
rules:
- apiGroups: [""]
  resources: [configmaps]
  resourceNames:
  # The CAs of the API server's clients, under the key client-ca-file. It keeps a retired CA until that expires.
  - extension-apiserver-authentication
  # The CAs of the API server itself, under the key ca.crt.
  - kube-root-ca.crt
  # For a bundle of your own.
  - ca-bundle
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: certrotor:ca-reader
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "certrotor:ca-reader"}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
