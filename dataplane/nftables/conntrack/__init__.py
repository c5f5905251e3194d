"""What the netlink backend does with conntrack: flow records, counters and ending stale flows."""
