"""From every policy API to ordered rules for each local pod. `compiler` drives these steps:

1. `reading` turns each object into a `policies.Policy`, with the help of `schemas` and `parts`.
2. `rulebook` finds the policies that select a pod, and `translation` makes rules of them.
3. A rule names its peers as `groups`, whose members come from the `peer_index` of pods, nodes and Services.
4. `output` tells the backend which rules and which members have changed.
"""
