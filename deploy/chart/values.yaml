# docs/reference/helm-values.md describes each value.

# No image is published: `make image IMAGE=...` builds one.
image: localhost/dataplane-agent:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The API server's real URL, if none of the kubelet's files below names it.
apiServer: ""
kubeletKubeconfigs:
  - /etc/kubernetes/kubelet.conf # kubeadm, kind
  - /var/lib/kubelet/kubeconfig # kops

# The agent's flags, without their dashes: {routing: vxlan, dns-cache: false, uplink: [eth0, eth1]}
flags: {}

cni:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d

metrics:
  port: 19249
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Enough for 20,000 Pods and 5,000 Services. No limits: the kernel charges the node's connections to this pod too.
resources:
  requests:
    cpu: 100m
    memory: 352Mi
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []

# With a surge, a node's new pod starts beside the old one, and takes over.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
minReadySeconds: 0 # above 0, a surge on several nodes can stall
