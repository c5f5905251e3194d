"""Enforces network policy with nftables, for both backends.

`dataplane.policy_state` is the input. `chains` renders its rules, and `spec` turns a table's wanted contents
into nft commands. `primary` is the node's table, and `secondary` the tables inside pods.
"""
