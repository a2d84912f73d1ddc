apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration: {imagePullPolicy: Never, ignorePreflightErrors: [all]}
patches: {directory: /etc/kubeadm/patches}
skipPhases: [addon/coredns]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: VERSION
imageRepository: localhost
controlPlaneEndpoint: 198.51.100.11:6443
etcd:
  local: {imageTag: 3.4.16}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# These suit a host inside a test.
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
# These leave the kernel's own settings alone.
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s, tcpEstablishedTimeout: 0s}
