apiVersion: v1
kind: ServiceAccount
metadata:
  name: certrotor-approver
  namespace: certrotor-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: certrotor:approver
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests]
  verbs: [list, watch]
- apiGroups: [certificates.k8s.io]
  resources: [certificatesigningrequests/approval]
  verbs: [update]
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kubelet-serving]
  verbs: [approve]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: certrotor:approver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "certrotor:approver"}
subjects:
- {kind: ServiceAccount, name: certrotor-approver, namespace: certrotor-system}
---
# The approver reads the API server's Service IP, so as never to approve it.
# This Role must stay in the namespace "default".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: certrotor:approver
  namespace: default
rules:
- apiGroups: [""]
  resources: [services]
  resourceNames: [kubernetes]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: certrotor:approver
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "certrotor:approver"}
subjects:
- {kind: ServiceAccount, name: certrotor-approver, namespace: certrotor-system}
