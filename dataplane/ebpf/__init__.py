"""The eBPF backend: loading, maps and attachment."""
