# Not a whole Cluster: merge these fields into yours, with `kops edit cluster`.
spec:
  networking:
    cni: {}
  kubeProxy:
    enabled: false
  kubeControllerManager:
    allocateNodeCIDRs: true
    configureCloudRoutes: false
