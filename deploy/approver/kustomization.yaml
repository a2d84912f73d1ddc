apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, rbac.yaml, deployment.yaml]

# Set this to where you pushed the image.
images:
- {name: certrotor, newName: certrotor, newTag: latest}

# Each entry is a flag of "certrotor approve". A change rolls the Deployment.
configMapGenerator:
- name: certrotor-approver
  namespace: certrotor-system
  literals:
  # Set this to your nodes' ranges, separated by commas. Until then the approver refuses to start.
  - CERTROTOR_ALLOW_CIDR=
  - CERTROTOR_ALLOW_DNS={node}
