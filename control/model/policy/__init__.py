"""Compiles every policy API into ordered rules for each local pod. `compiler` drives these steps:

1. `parsing` turns each object into a `policies.Policy`, with the help of `schemas` and `fields`.
2. `policy_index` finds the policies that select a pod, and `translation` makes rules of them.
3. A rule names its peers as `groups`, whose members come from the `peer_index` of pods, nodes and Services.
4. `output` tells the backend which rules and which members have changed.
"""
