# One pod on HOST that names a Secret in each usual way, and one on another Node.
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
- {apiVersion: v1, kind: ServiceAccount, metadata: {name: default, namespace: shop}}
- {apiVersion: v1, kind: Secret, metadata: {name: volume, namespace: shop}}
- apiVersion: v1
  kind: PersistentVolume
  metadata: {name: disk}
  spec:
    accessModes: [ReadWriteOnce]
    capacity: {storage: 1Gi}
    csi: {driver: disk.example.com, volumeHandle: a, nodeStageSecretRef: {name: disk, namespace: storage}}
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata: {name: disk, namespace: shop}
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, volumeName: disk}
- apiVersion: v1
  kind: Pod
  metadata: {name: on-HOST, namespace: shop}
  spec:
    nodeName: HOST
    imagePullSecrets: [{name: pull}]
    initContainers:
    - {name: a, image: none, envFrom: [{secretRef: {name: env-from}}]}
    containers:
    - {name: b, image: none, env: [{name: A, value: a}, {name: B, valueFrom: {secretKeyRef: {name: env, key: b}}}]}
    volumes:
    - {name: a, secret: {secretName: volume}}
    - {name: b, projected: {sources: [{secret: {name: projected}}]}}
    - {name: c, persistentVolumeClaim: {claimName: disk}}
- apiVersion: v1
  kind: Pod
  metadata: {name: elsewhere, namespace: shop}
  spec:
    nodeName: another
    containers: [{name: a, image: none, envFrom: [{secretRef: {name: not-exposed}}]}]
