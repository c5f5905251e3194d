"""The chains that translate a Service flow's destination to one of its backends.

A rule cannot use one lookup's result as the key of the next, so results pass through the packet's
priority. Only the first packet to a Service is used like that, and unlike a mark, the priority of a
forwarded packet belongs to nobody.

No map that grows with the Services holds a jump, since adding one makes the kernel check all others.
So frontends share a chain for each number of backends, and one for each affinity timeout.
"""

from dataplane.kernel.netfilter.syntax import CLIENT_HASHES, FAMILIES, HAS_PORTS, PROTOCOLS, IpFamily
from dataplane.nftables.ruleset.names import (
    FIRST_BACKEND_HASH,
    NO_AFFINITY,
    OUTSIDERS,
    SERVICE_LABEL,
    TABLE,
)


def frontend_chains(family: IpFamily) -> str:
    """Declares the chains that take a frontend's first packet, and admit, translate or refuse it."""
    v, ip, frontend = family.version, family.ip, family.frontend
    hide_loopback = "ip saddr 127.0.0.0/8 ip saddr set 0.0.0.0" if v == 4 else ""
    connection = f"jhash {ip} daddr . tcp dport . tcp sport mod {CLIENT_HASHES} seed 0"
    inside = ("local_pods", "peer_pods", "peer_addresses")
    outside = " ".join(f"{ip} daddr != @{name}{v}" for name in inside)
    return f"""
    # A connection that conntrack meets midway may have begun before its destination was a frontend.
    chain arriving{v} {{
        tcp flags & (syn | ack) != syn {ip} daddr @own_addresses{v} meta priority set 0 accept
        jump admit{v}
        {ip} saddr != @local_pods{v} meta priority set {frontend} map @{OUTSIDERS}sizes{v} goto outsider{v}
        jump choose{v}
        goto empty{v}
    }}
    chain outsider{v} {{
        jump {OUTSIDERS}choose{v}
        goto empty{v}
    }}
    chain own{v} {{
        tcp flags & (syn | ack) != syn {ip} daddr != @cluster_ips{v} meta priority set 0 accept
        jump admit{v}
        {hide_loopback}
        jump choose{v}
        jump restore_loopback_source
        meta l4proto udp {frontend} != @dropping{v} goto redirected_no_endpoint
        goto empty{v}
    }}
    chain admit{v} {{
        # nft 1.0.6 miscompiles `meta l4proto` in a lookup among ranges.
        {frontend} @guarded{v} {ip} daddr . ct protocol . th dport . {ip} saddr != @admitted{v} \
            goto dropped_source_range
        tcp flags & (syn | ack) != syn goto rejected_no_flow
        ct label set {SERVICE_LABEL}
    }}
    # If such a connection gets no answer, it was the Service's after all.
    chain await_answer{v} {{
        meta priority set 0
        {connection} @unanswered {connection} != @awaited goto rejected_no_flow
        tcp flags & (psh | fin) != 0 add @awaited {{ {connection} }} add @unanswered {{ {connection} }}
    }}
    chain missing_port{v} {{
        {outside} goto rejected_no_endpoint
    }}
    chain own_missing_port{v} {{
        meta l4proto udp {outside} goto redirected_no_endpoint
        goto missing_port{v}
    }}
    chain empty{v} {{
        {frontend} @dropping{v} goto dropped_no_local_endpoint
        goto rejected_no_endpoint
    }}
"""


def backend_choice_chains(family: IpFamily, clients: str) -> str:
    """Declares the chains that choose a backend and translate to it. They return only if there is none.

    `clients` is `EVERYONE` or `OUTSIDERS`, and says which of a frontend's two backend lists they read.
    """
    v, ip, frontend = family.version, family.ip, family.frontend
    translate = f"{HAS_PORTS} dnat {ip} to {frontend} . meta priority map @{clients}backends{v}"
    return f"""
    chain {clients}choose{v} {{
        meta priority set {frontend} map @affinity_ids{v} jump {clients}recall{v}
        meta priority set {frontend} map @{clients}sizes{v} meta priority vmap @pickers
        {translate}
        # The list may have shrunk since its size was read.
        meta priority set 0 {translate}
    }}
    # The hash of a backend that has left the list finds nothing, and is forgotten.
    chain {clients}recall{v} {{
        meta priority set {family.affinity_key} map @affinity {translate}
        meta priority set {frontend} map @affinity_ids{v} delete @affinity {{ {family.affinity_key} : 0 }}
    }}
"""


def random_choice_chain(size: int) -> str:
    """Declares the chain that draws a position in a list of `size` backends."""
    return _shared_chain("pickers", size, f"pick_1_of_{size}", f"meta priority set numgen random mod {size}")


def affinity_update_chain(seconds: int) -> str:
    """Declares the chain that stores a client's backend for `seconds`.

    Each timeout needs its own chain, since a rule's timeout is a constant.
    """
    rules = (
        f"meta l4proto {protocol} meta priority set {family.dialled} map @affinity_ids{family.version} "
        f"update @affinity {{ {family.affinity_key} timeout {seconds}s : "
        f"jhash {family.ip} daddr . th dport mod {FIRST_BACKEND_HASH} "
        f"seed 0 offset {FIRST_BACKEND_HASH} }} return"
        for family in FAMILIES
        for protocol in PROTOCOLS
    )
    return _shared_chain("keepers", seconds, f"keep_for_{seconds}s", *rules, f"counter name {NO_AFFINITY}")


def _shared_chain(verdict_map: str, key: int, chain: str, *rules: str) -> str:
    """Returns the commands that add a chain, and the element of `verdict_map` that jumps to it."""
    lines = [f"add chain {TABLE} {chain}", *(f"add rule {TABLE} {chain} {rule}" for rule in rules)]
    return "\n".join([*lines, f"add element {TABLE} {verdict_map} {{ {key} : jump {chain} }}\n"])
