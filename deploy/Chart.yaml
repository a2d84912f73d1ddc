# This folder is the chart, so that its templates can include the kustomize bases beside them.
apiVersion: v2
name: certrotor
description: Approves the certificate requests of nodes, carries CA bundles, and watches a fleet's certificates
type: application
version: 0.1.0
kubeVersion: ">=1.29.0-0"
annotations:
  licenses: Apache-2.0
