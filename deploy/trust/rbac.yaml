apiVersion: v1
kind: ServiceAccount
metadata:
  name: certrotor-trust
  namespace: certrotor-trust
---
# Put your targets' names in place of the examples, and delete the rules that
# you do not use. Keep resourceNames: whoever sets an object's caBundle can pose
# as its server. policy.yaml keeps "patch" from changing any other field.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: certrotor:trust
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [example]
  verbs: [get, list, watch, patch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [widgets.example.com]
  verbs: [get, list, watch, patch]
- apiGroups: [apiregistration.k8s.io]
  resources: [apiservices]
  resourceNames: [v1.metrics.example.com]
  verbs: [get, list, watch, patch]
# A source. Its objects are selected by signer, so they cannot be named here.
- apiGroups: [certificates.k8s.io]
  resources: [clustertrustbundles]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: certrotor:trust
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "certrotor:trust"}
subjects:
- {kind: ServiceAccount, name: certrotor-trust, namespace: certrotor-trust}
---
# Each namespace with a source needs this Role and its binding. Whoever may read
# a Secret may read all of its keys, so prefer a ConfigMap.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: certrotor:trust
  namespace: certrotor-trust
rules:
- apiGroups: [""]
  resources: [configmaps, secrets]
  resourceNames: [ca-bundle]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: certrotor:trust
  namespace: certrotor-trust
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "certrotor:trust"}
subjects:
- {kind: ServiceAccount, name: certrotor-trust, namespace: certrotor-trust}
