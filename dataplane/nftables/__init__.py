"""The netlink backend: one nftables table over the kernel's routing and connection tracking.

Read `backend` first. It turns the desired state into set elements with `elements`, `peers` and
`source_ports`, and writes them through `table`. `ruleset` has the rules, and says how a packet goes through
them. `conntrack` makes flow records and ends stale flows.
"""
