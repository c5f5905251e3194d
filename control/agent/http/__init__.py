"""The agent's TCP ports: the kubelet's probes and /metrics."""
