"""Network policy, flattened into the eBPF backend's maps."""
