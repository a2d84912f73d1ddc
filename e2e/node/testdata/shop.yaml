# Two servers behind a Service, which a rollover restarts, and one that nothing would make again.
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      containers:
      - {name: shop, image: "localhost/workload:1", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 5}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shop}
spec: {minAvailable: 1, selector: {matchLabels: {app: shop}}}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec: {clusterIP: 10.96.0.80, selector: {app: shop}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Pod
metadata: {name: direct}
spec:
  nodeName: cp-1
  automountServiceAccountToken: false
  containers: [{name: direct, image: "localhost/workload:1"}]
---
apiVersion: v1
kind: Pod
metadata: {name: bare}
spec:
  nodeName: worker-1
  terminationGracePeriodSeconds: 0
  containers: [{name: bare, image: "localhost/pause:1"}]
