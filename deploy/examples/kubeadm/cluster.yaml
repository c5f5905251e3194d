# kubeadm init --config cluster.yaml
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
networking:
  podSubnet: 10.244.0.0/16 # this makes the controller manager give each Node a pod CIDR
  serviceSubnet: 10.96.0.0/16
proxy:
  disabled: true
