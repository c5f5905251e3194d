"""Names and numbers that the rules share with the code that fills and reads the table."""

from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.tags import SERVICE_TABLE_NAME

BACKEND_NAME = "netlink"
TABLE = f"inet {SERVICE_TABLE_NAME}"
# Conntrack labels, by which the backend knows the flows that it translated.
SERVICE_LABEL, MASQUERADE_LABEL = 118, 119
# What the names of a backend list's maps and chains start with.
EVERYONE, OUTSIDERS = "", "outsider_"
# A backend list is indexed by position below this, and by affinity token from here on.
FIRST_BACKEND_HASH = 1 << 30
NO_AFFINITY = "no_affinity"  # the counter of clients for whom the map had no room
BEGUN = "begun"  # the counter of the flows that are reported
DNS_LOG_GROUP = 25713
CLOSED_SECONDS = 2  # for stragglers; a connection's record waits that long
# Clients that share an address must not get a port that the server still has in TIME_WAIT. Linux keeps
# that for 60 s, and its timers may run 5 s late.
HELD_PORT_SECONDS = 65
HALF_CLOSED_SECONDS = 3600  # kube-proxy's, where the kernel's own is 60
# The ids of entries with a translated source that have lately seen a FIN. `time_wait` reads it.
CLOSING_SET, CLOSING_SECONDS, MOST_CLOSING = "closing", 6, 16_384
# nft mishandles deleting and adding neighbouring ranges in one transaction, so these are filled anew.
RANGE_SETS = frozenset(
    f"{name}{family.version}"
    for name in ("local_pods", "peer_pods", "unmasqueraded", "route_sources")
    for family in FAMILIES
)
