flags:
  # Pods keep their own address towards these networks, which need a route back to the pod CIDRs.
  non-masquerade-cidr: []
  # Node ports open only on the address that the Node reports.
  nodeport-addresses: primary
