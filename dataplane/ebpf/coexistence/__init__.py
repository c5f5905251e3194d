"""What the eBPF backend sets up in netfilter and routing, to work beside the node's own rules and routes.

Read `detour` first. Each of the other modules handles one case, and can remove what it made.
"""
