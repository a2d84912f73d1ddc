apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, policy.yaml, rbac.yaml, deployment.yaml]

# Set this to where you pushed the image.
images:
- {name: certrotor, newName: certrotor, newTag: latest}

# Each entry is a flag of "certrotor trust". A change rolls the Deployment.
configMapGenerator:
- name: certrotor-trust
  namespace: certrotor-trust
  literals:
  # Name your sources and targets here, one to a line, and again in rbac.yaml.
  - |-
    CERTROTOR_FROM=configmap:certrotor-trust/ca-bundle/ca.crt
  - |-
    CERTROTOR_TO=validatingwebhook:example
    mutatingwebhook:example
  - CERTROTOR_OVERLAP=1h
