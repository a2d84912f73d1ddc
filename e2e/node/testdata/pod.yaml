apiVersion: v1
kind: ServiceAccount
metadata: {name: shop}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects: [{kind: ServiceAccount, name: shop, namespace: default}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: shop}
rules:
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [shop-tls], verbs: [get, list, watch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: shop}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: shop}
subjects: [{kind: ServiceAccount, name: shop}]
---
apiVersion: v1
kind: Pod
metadata: {name: shop}
spec:
  serviceAccountName: shop
  containers:
  - name: certrotor
    image: registry.example.com/certrotor:1
    args: [request, --secret=default/shop-tls, --signer=kubernetes.io/kube-apiserver-client, --common-name=shop-client, "--metrics-addr=:8080"]
    readinessProbe: {httpGet: {path: /readyz, port: 8080}, periodSeconds: 1}
    # The image's own user must do.
    securityContext: {readOnlyRootFilesystem: true, runAsNonRoot: true}
