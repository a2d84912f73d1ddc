# What "certrotor approve --hosts" needs besides the roles in deploy/approver.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: certrotor:hosts:approver
rules:
- apiGroups: [certificates.k8s.io]
  resources: [signers]
  resourceNames: [kubernetes.io/kube-apiserver-client-kubelet]
  verbs: [approve]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
  resourceNames: [certrotor-no-auto-approval, certrotor-revocations, certrotor-keep-hosts, certrotor-revoked-hosts]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: certrotor:hosts:approver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "certrotor:hosts:approver"}
subjects:
- {kind: ServiceAccount, name: certrotor-approver, namespace: certrotor-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: certrotor:hosts:approver
  namespace: certrotor-hosts
rules:
# It creates a pin under --first-use, and patches one with its latest certificate.
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch, create, patch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [revoked]
  verbs: [list, watch]
# It lists the certificates that may write under a reused name in this Role. RBAC lets it grant only what it holds.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles]
  resourceNames: [successors]
  verbs: [get, update]
- apiGroups: [certrotor.io]
  resources: ["*"]
  verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: certrotor:hosts:approver
  namespace: certrotor-hosts
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "certrotor:hosts:approver"}
subjects:
- {kind: ServiceAccount, name: certrotor-approver, namespace: certrotor-system}
