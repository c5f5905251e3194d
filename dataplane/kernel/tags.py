"""How the agent recognises what it made, so that it repairs and removes nothing else."""

ROUTE_PROTOCOL = 219  # unassigned in iproute2's rt_protos
# Higher than the usual defaults, so that our routes never replace or hide those of others.
ROUTE_METRIC = 2190
ROUTE_TABLE = RULE_PRIORITY = 219
TUNNEL_NAME = "dptunnel"
WIREGUARD_NAME = "dpwg"
TO_PODS_TABLE, FROM_PODS_TABLE = 217, 218  # the routing tables of encryption
FILTER_PRIORITY = FILTER_HANDLE = 219
FILTER_NAME_PREFIX = "dataplane:"
POD_LINK_PREFIX = "dpv"
# Named like a pod's link, so that a firewall which lets pods' traffic through lets the detour's through too.
DETOUR_NAME = f"{POD_LINK_PREFIX}detour"
DETOUR_TABLE_NAME = "dataplane_detour"
SERVICE_TABLE_NAME = "dataplane"  # the nftables table of the netlink backend
