"""What the eBPF backend sets up in netfilter and routing, to work beside the node's own rules and routes.

`slow_path` turns the `detour` on while `host_rules` finds rules that need it. Each of the other modules
handles one case, and can remove what it made.
"""
