# kube-controller-manager approves any token holder and any self-renewal that RBAC allows, and
# "kubeadm upgrade" puts those bindings back. This keeps it out, whichever user it runs as.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: certrotor-no-auto-approval
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [certificates.k8s.io]
      apiVersions: ["*"]
      operations: [UPDATE]
      resources: [certificatesigningrequests/approval]
  matchConditions:
  - name: kubelet-client
    expression: object.spec.signerName == 'kubernetes.io/kube-apiserver-client-kubelet'
  validations:
  - expression: "!object.?status.?conditions.orValue([]).exists(c, c.type == 'Approved' && c.?reason.orValue('') == 'AutoApproved')"
    reason: Forbidden
    message: certrotor approve --hosts decides the client requests of nodes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: certrotor-no-auto-approval
spec:
  policyName: certrotor-no-auto-approval
  validationActions: [Deny]
---
# Refuses every write by a node that "certrotor hosts revoke" has named.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: certrotor-revoked-hosts
spec:
  # With Fail, an API server that cannot load Secrets would refuse everyone's writes, and so its own repair.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Secret}
  matchConstraints:
    resourceRules:
    - apiGroups: ["*"]
      apiVersions: ["*"]
      operations: ["*"]
      resources: ["*/*"]
  matchConditions:
  - name: node
    expression: request.userInfo.username.startsWith('system:node:')
  validations:
  - expression: "!has(params.data) || !(request.userInfo.username.substring(size('system:node:')) in params.data)"
    reason: Forbidden
    message: this host is revoked; see certrotor hosts list
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: certrotor-revoked-hosts
spec:
  policyName: certrotor-revoked-hosts
  validationActions: [Deny]
  # The first revocation creates the Secret. It is no part of these files, so applying them again lifts none.
  paramRef: {name: revoked, namespace: certrotor-hosts, parameterNotFoundAction: Allow}
