"""Names and numbers that the rules share with the code that fills and reads the table."""

from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.tags import SERVICE_TABLE_NAME

BACKEND_NAME = "netlink"
TABLE = f"inet {SERVICE_TABLE_NAME}"
# Conntrack labels, by which the backend knows the flows that it translated.
SERVICE_LABEL, MASQUERADE_LABEL = 118, 119
# A frontend has a backend list for everyone, and under `externalTrafficPolicy: Local` one for clients from
# elsewhere. The names of a list's maps and chains start with these.
EVERYONE, OUTSIDERS = "", "outsider_"
# A backend list is indexed by position below this, and by a backend's hash from here on.
FIRST_BACKEND_HASH = 1 << 30
NO_AFFINITY = "no_affinity"  # the counter of clients for whom the affinity map had no room
FLOWS_BEGUN = "begun"  # the counter of pods' and Services' new flows
DNS_LOG_GROUP = 25713
CLOSED_SECONDS = 2  # a closed connection's entry stays for late packets, and its record waits that long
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
