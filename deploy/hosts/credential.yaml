# The credential that all hosts share, which "certrotor hosts kubeconfig" prints.
# Unlike a bootstrap token it is not in system:bootstrappers, so it gets nothing approved by itself.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: host
  namespace: certrotor-hosts
automountServiceAccountToken: false
---
# kube-controller-manager fills in a token that never expires.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: host-token
  namespace: certrotor-hosts
  annotations:
    kubernetes.io/service-account.name: host
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: certrotor:hosts:request
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects:
- {kind: ServiceAccount, name: host, namespace: certrotor-hosts}
---
# A proof names the cluster by the UID of kube-system. A host reads it if its kubeconfig does not tell.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: certrotor:hosts:cluster-id
rules:
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: certrotor:hosts:cluster-id
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "certrotor:hosts:cluster-id"}
subjects:
- {kind: ServiceAccount, name: host, namespace: certrotor-hosts}
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers"}
