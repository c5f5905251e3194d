"""Network policy, flattened into the eBPF backend's maps.

`maps` is the entry point, and `version` writes the entries, from what `classes` and `ports` work out.
`learned` and `patterns` serve the rules with domain names. bpf/lib/policy.h reads the maps.
"""
