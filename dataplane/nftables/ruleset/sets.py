"""The declarations of the table's sets, maps and counters.

`dataplane.nftables.elements` turns the desired state into their elements. Packets fill the dynamic ones.
"""

from dataplane.drops.rules import LOGGED_SET
from dataplane.kernel.netfilter.syntax import IpFamily
from dataplane.limits import Limits
from dataplane.nftables.ruleset.names import (
    CLOSING_SECONDS,
    CLOSING_SET,
    FLOWS_BEGUN,
    MOST_CLOSING,
    NO_AFFINITY,
    OUTSIDERS,
)

_ANSWER_SECONDS = 5  # how long a connection that conntrack has met midway may go unanswered


def shared_sets(limits: Limits) -> str:
    """Declares the sets, maps and counters that serve both address families."""
    return f"""
    # From a client's hash and an affinity's id to the hash of the client's backend.
    # numgen stands for any integer: nft 1.0.6 crashes when it lists a typeof with jhash.
    map affinity {{
        typeof numgen inc mod 1 . meta priority : meta priority
        flags dynamic, timeout
        size {limits.netlink_affinities}
    }}
    counter {NO_AFFINITY} {{ }}
    counter {FLOWS_BEGUN} {{ }}
    # From a number of backends to the chain that draws one of that many.
    map pickers {{ typeof meta priority : verdict; }}
    # From an affinity's timeout to the chain that stores an affinity for that long.
    map keepers {{ typeof meta priority : verdict; }}
    # Connections whose drop has been logged lately.
    set logged {{ {LOGGED_SET} }}
    # Connections with a translated source that have lately seen a FIN.
    set {CLOSING_SET} {{
        typeof ct id
        flags dynamic, timeout
        timeout {CLOSING_SECONDS}s
        size {MOST_CLOSING}
    }}
    # Clients whose masqueraded port the server still had in use.
    set clashed {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout 2s; size 4096; }}
    # Connections met midway: those that may still be answered, and all that have sent data.
    set awaited {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout {_ANSWER_SECONDS}s; size 16384; }}
    set unanswered {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout 120s; size 16384; }}
    # The node's links to other machines.
    set links {{ typeof iif; }}
    # Ports at which the node is reached, which a masqueraded flow must not take.
    set taken_ports {{ type inet_proto . inet_service; }}
    # The tunnel's link and UDP port. Both are empty on a node without a tunnel.
    set tunnel_link {{ typeof oifname; }}
    set tunnel_port {{ typeof udp dport; }}
    # The WireGuard link, if there is one.
    set wireguard_link {{ typeof oifname; }}
"""


def family_sets(family: IpFamily) -> str:
    """Declares the sets and maps of one address family."""
    v, ip, address, frontend = family.version, family.ip, family.address, family.frontend_type
    to_number = f"typeof {ip} daddr . meta l4proto . udp dport : meta priority"
    return f"""
    # Each local pod's link with its address; then this node's pod CIDRs, and the other nodes'.
    set pods{v} {{ type ifname . {address}; }}
    set local_pods{v} {{ typeof {ip} saddr; flags interval; }}
    set peer_pods{v} {{ typeof {ip} saddr; flags interval; }}
    # Other nodes' addresses: those that pods reach directly, and those behind the tunnel.
    set peer_addresses{v} {{ typeof {ip} saddr; }}
    set tunnelled_addresses{v} {{ typeof {ip} saddr; }}
    # Destinations that see a pod's own address.
    set unmasqueraded{v} {{ typeof {ip} saddr; flags interval; }}
    # Clients that hold too much of conntrack, and get no new connection.
    set over_share{v} {{ typeof {ip} saddr; flags timeout; }}
    # The tunnel's local end, and its remote ones.
    set tunnel_address{v} {{ typeof {ip} saddr; }}
    set tunnel_peers{v} {{ typeof {ip} saddr; }}
    # The Node's addresses, which peers accept through WireGuard.
    set wireguard_sources{v} {{ typeof {ip} saddr; }}
    # The address to masquerade to, by link, and by link and destination where a route names one.
    map sources{v} {{ typeof iif : {ip} saddr; }}
    map route_sources{v} {{ typeof iif . {ip} daddr : {ip} saddr; flags interval; }}
    # The same for our own links, by name: one that is made anew has its routes before we know its index.
    map own_link_sources{v} {{ typeof oifname : {ip} saddr; }}
    # This node's addresses, and every Service's ClusterIP.
    set own_addresses{v} {{ typeof {ip} saddr; }}
    set cluster_ips{v} {{ typeof {ip} saddr; }}
    # Pods that a node port or host port leads to at the same port. They may keep it as a source port.
    set published{v} {{ type {frontend}; }}
    # From a frontend to its number of backends. Every frontend is here.
    map sizes{v} {{ {to_number}; }}
    # From a frontend and a position, or a backend's hash, to the backend.
    map backends{v} {{ type {frontend} . classid : {address} . inet_service; }}
    # The same two for clients from elsewhere, under `externalTrafficPolicy: Local`.
    map {OUTSIDERS}sizes{v} {{ {to_number}; }}
    map {OUTSIDERS}backends{v} {{ type {frontend} . classid : {address} . inet_service; }}
    # Frontends that drop, and do not refuse, while they have no backend.
    set dropping{v} {{ type {frontend}; }}
    # Frontends that have source ranges, and those ranges.
    set guarded{v} {{ type {frontend}; }}
    set admitted{v} {{ type {frontend} . {address}; flags interval; }}
    # From a frontend with session affinity to the affinity's id, and to its timeout.
    map affinity_ids{v} {{ {to_number}; }}
    map affinity_seconds{v} {{ {to_number}; }}
"""
