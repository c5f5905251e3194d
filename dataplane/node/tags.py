"""How the agent recognises what it made, so that it repairs and removes nothing else."""

ROUTE_PROTOCOL = 219  # unassigned in iproute2's rt_protos
# Higher than the usual defaults, so that our routes never replace or hide those of others.
ROUTE_METRIC = 2190
TUNNEL_NAME = "dptunnel"
FILTER_PRIORITY = FILTER_HANDLE = 219
FILTER_NAME_PREFIX = "dataplane:"
POD_LINK_PREFIX = "dpv"
