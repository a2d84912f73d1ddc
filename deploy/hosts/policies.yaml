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
# The shared credential may go into any image, so it can file nothing but a small CSR for a node's client certificate.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: certrotor-shared-credential
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [certificates.k8s.io]
      apiVersions: ["*"]
      operations: [CREATE]
      resources: [certificatesigningrequests]
  matchConditions:
  - name: shared-credential
    expression: request.userInfo.username == 'system:serviceaccount:certrotor-hosts:host'
  validations:
  - expression: object.spec.signerName == 'kubernetes.io/kube-apiserver-client-kubelet'
    reason: Forbidden
    message: the hosts' shared credential may ask only for a node's client certificate
  - expression: size('%s'.format([dyn(object)])) <= 16384
    reason: Forbidden
    message: a CSR from the hosts' shared credential may have 16 KiB
  - expression: "!has(object.metadata.finalizers) && !has(object.metadata.ownerReferences)"
    reason: Forbidden
    message: a CSR from the hosts' shared credential may have no finalizer and no owner
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: certrotor-shared-credential
spec:
  policyName: certrotor-shared-credential
  validationActions: [Deny]
