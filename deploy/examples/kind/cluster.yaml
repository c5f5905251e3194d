# kind create cluster --config cluster.yaml
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
networking:
  disableDefaultCNI: true
  kubeProxyMode: none
  # ipFamily: dual
nodes:
  - role: control-plane
  - role: worker
  - role: worker
