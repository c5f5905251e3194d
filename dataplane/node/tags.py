"""How the agent recognises what it made, so that it repairs and removes nothing else."""

ROUTE_PROTOCOL = 219  # unassigned in iproute2's rt_protos
POD_LINK_PREFIX = "dpv"
