flags:
  # The cloud drops packets from pods' addresses. Its firewall must pass UDP 8473 between all nodes.
  routing: vxlan
