"""The table's rules. They are the same on every node: all that varies is in sets and maps.

A rule cannot use one lookup's result as the key of the next, so results pass through the packet's
priority. Only the first packet to a Service is used like that, and unlike a mark, the priority of a
forwarded packet belongs to nobody.

No map that grows with the Services holds a jump, since adding one makes the kernel check all others.
"""

from dataplane.drops.rules import LOGGED_SET, drop_chains
from dataplane.kernel.netfilter.syntax import CLIENT_HASHES, FAMILIES, HAS_PORTS, PROTOCOLS, IpFamily
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.limits import Limits
from dataplane.nftables.ruleset.masquerade import masquerade_chains
from dataplane.nftables.ruleset.names import (
    BEGUN,
    CLOSING_SECONDS,
    CLOSING_SET,
    DNS_LOG_GROUP,
    EVERYONE,
    FIRST_BACKEND_HASH,
    HELD_PORT_SECONDS,
    MASQUERADE_LABEL,
    MOST_CLOSING,
    NO_AFFINITY,
    OUTSIDERS,
    SERVICE_LABEL,
    TABLE,
)

_ANSWER_SECONDS = 5  # for a connection that conntrack has met midway


def skeleton(policy: dict[str, int], limits: Limits) -> str:
    """The table without elements."""
    brief, follow = _timeout_policy(policy)
    lasting, hold_port = _timeout_policy(policy and {**policy, "time_wait": HELD_PORT_SECONDS})
    parts = [
        brief,
        lasting,
        _shared_sets(limits),
        *map(_sets, FAMILIES),
        _hooks(limits),
        _loopback_chains(),
        _timeout_chains(follow, hold_port),
        drop_chains(limits),
    ]
    for family in FAMILIES:
        parts += [
            _service_chains(family),
            _source_chains(family, follow),
            masquerade_chains(family, MASQUERADE_LABEL),
            _guard_chains(family),
        ]
        parts += [_choice_chains(family, audience) for audience in (EVERYONE, OUTSIDERS)]
    return f"table {TABLE} {{{''.join(parts)}}}\n"


def _timeout_policy(policy: dict[str, int]) -> tuple[str, str]:
    """Its declaration, and the statements that count a new flow and give it the policy."""
    count = f"counter name {BEGUN}"
    if not policy:
        return "", count
    name = "_".join(["tcp", *map(str, policy.values())])  # it cannot be changed, so this tells its content
    timeouts = ", ".join(f"{state}: {seconds}" for state, seconds in policy.items())
    declaration = f"\nct timeout {name} {{ protocol tcp; l3proto ip; policy = {{ {timeouts} }}; }}\n"
    return declaration, f'{count} ct timeout set "{name}"'


def picker(size: int) -> str:
    """Declares the chain that all lists of `size` backends share."""
    return _dispatched("pickers", size, f"pick_1_of_{size}", f"meta priority set numgen random mod {size}")


def keeper(seconds: int) -> str:
    """Declares the chain that all affinities of `seconds` share. A rule's timeout is a constant."""
    rules = (
        f"meta l4proto {protocol} meta priority set {family.dialled} map @affinity_ids{family.version} "
        f"update @affinity {{ {family.affinity_key} timeout {seconds}s : "
        f"jhash {family.ip} daddr . th dport mod {FIRST_BACKEND_HASH} "
        f"seed 0 offset {FIRST_BACKEND_HASH} }} return"
        for family in FAMILIES
        for protocol in PROTOCOLS
    )
    return _dispatched("keepers", seconds, f"keep_for_{seconds}s", *rules, f"counter name {NO_AFFINITY}")


def _dispatched(verdict_map: str, key: int, chain: str, *rules: str) -> str:
    lines = [f"add chain {TABLE} {chain}", *(f"add rule {TABLE} {chain} {rule}" for rule in rules)]
    return "\n".join([*lines, f"add element {TABLE} {verdict_map} {{ {key} : jump {chain} }}\n"])


def _shared_sets(limits: Limits) -> str:
    return f"""
    # numgen stands for any integer: nft 1.0.6 crashes when it lists a typeof with jhash.
    map affinity {{
        typeof numgen inc mod 1 . meta priority : meta priority
        flags dynamic, timeout
        size {limits.netlink_affinities}
    }}
    counter {NO_AFFINITY} {{ }}
    counter {BEGUN} {{ }}
    map pickers {{ typeof meta priority : verdict; }}
    map keepers {{ typeof meta priority : verdict; }}
    set logged {{ {LOGGED_SET} }}
    set {CLOSING_SET} {{
        typeof ct id
        flags dynamic, timeout
        timeout {CLOSING_SECONDS}s
        size {MOST_CLOSING}
    }}
    set clashed {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout 2s; size 4096; }}
    set awaited {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout {_ANSWER_SECONDS}s; size 16384; }}
    set unanswered {{ typeof numgen inc mod 1; flags dynamic, timeout; timeout 120s; size 16384; }}
    set links {{ typeof iif; }}
    set taken_ports {{ type inet_proto . inet_service; }}
    set tunnel_link {{ typeof iif; }}
    set tunnel_port {{ typeof udp dport; }}
"""


def _hooks(limits: Limits) -> str:
    """The nat chains see only a flow's first packet, and come just before kube-proxy's.

    They also see the refusal of a first packet, which is the one thing that they get in the reply direction.
    """
    dns_rate = f"{limits.netlink_dns_reply_rate}/second burst 500 packets"
    return f"""
    chain check_source {{
        type filter hook prerouting priority raw
        iifname "{POD_LINK_PREFIX}*" goto from_pod
        ip daddr 127.0.0.0/8 iif != lo goto dropped_spoofed_source
        ip saddr 127.0.0.0/8 iif != lo goto dropped_spoofed_source
    }}
    chain from_pod {{
        iifname . ip saddr @pods4 ip daddr != 127.0.0.0/8 accept
        iifname . ip6 saddr @pods6 accept
        ip6 daddr ff02::/16 drop comment "what any IPv6 link says by itself"
        goto dropped_spoofed_source
    }}
    chain check_forwarded {{
        type filter hook forward priority filter - 10
        ct state invalid,new jump check_unanswered
        ct status snat meta l4proto tcp goto check_masqueraded
        udp sport 53 goto copy_dns_reply
    }}
    chain check_masqueraded {{
        tcp flags fin update @{CLOSING_SET} {{ ct id }}
        ct status ! assured tcp flags == ack ct direction reply goto note_clash
    }}
    chain check_unanswered {{
        ct state invalid jump stray4
        ct state invalid jump stray6
        ct state new ip daddr @cluster_ips4 goto missing_port4
        ct state new ip6 daddr @cluster_ips6 goto missing_port6
    }}
    chain note_clash {{
        jump note_clash4
        jump note_clash6
    }}
    # The agent names flows by these.
    chain copy_dns_reply {{
        oifname "{POD_LINK_PREFIX}*" ct direction reply limit rate {dns_rate} \\
            log group {DNS_LOG_GROUP} snaplen 1100 queue-threshold 1
    }}
    chain check_input {{
        type filter hook input priority filter - 10
        ct original ip saddr 127.0.0.0/8 jump restore_loopback_destination
        udp dport @tunnel_port goto to_tunnel
    }}
    chain to_tunnel {{
        ct label {SERVICE_LABEL} goto dropped_tunnel_stranger
        ip saddr @tunnel_peers4 ip daddr @tunnel_address4 accept
        ip6 saddr @tunnel_peers6 ip6 daddr @tunnel_address6 accept
        iif != lo goto dropped_tunnel_stranger
    }}
    # A stray packet of a translated flow is not translated, and reaches this node's stack. The reset
    # that answers it would end the real connection.
    chain check_output {{
        type filter hook output priority filter - 10
        ip saddr 0.0.0.0 jump restore_loopback_source
        ct state invalid tcp flags rst counter name no_flow drop
        ct state new tcp flags & (syn | ack) != syn jump await_answer
        udp sport 53 goto copy_dns_reply
    }}
    chain await_answer {{
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto await_answer4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto await_answer6
    }}
    chain translate_arriving {{
        type nat hook prerouting priority -110
        ct direction reply accept
        ip saddr @local_pods4 iif @links goto dropped_spoofed_source
        ip6 saddr @local_pods6 iif @links goto dropped_spoofed_source
        ip saddr @over_share4 jump no_room4
        ip6 saddr @over_share6 jump no_room6
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto arriving4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto arriving6
    }}
    chain translate_own {{
        type nat hook output priority -110
        ct direction reply accept
        meta priority set {FAMILIES[0].frontend} map @sizes4 goto own4
        meta priority set {FAMILIES[1].frontend} map @sizes6 goto own6
        oif != lo ip daddr @cluster_ips4 goto own_missing_port4
        oif != lo ip6 daddr @cluster_ips6 goto own_missing_port6
    }}
    chain translate_input {{
        type nat hook input priority 90
        ct direction reply accept
        meta nfproto ipv4 goto entering4
        meta nfproto ipv6 goto entering6
    }}
    chain translate_leaving {{
        type nat hook postrouting priority 90
        ct direction reply accept
        meta nfproto ipv4 goto leaving4
        meta nfproto ipv6 goto leaving6
    }}
    # After the operator's own rules, so that their SNAT wins.
    chain masquerade_pods {{
        type nat hook postrouting priority 190
        ct direction reply accept
        ip saddr @local_pods4 goto pod_leaving4
        ip6 saddr @local_pods6 goto pod_leaving6
    }}
    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject
    }}
"""


def _loopback_chains() -> str:
    """Routing never sees the 127.0.0.1 of a client whose Service leads elsewhere.

    So `route_localnet` is not needed, which would open the node's loopback whenever the table is gone.
    """
    ours = f"ct label {SERVICE_LABEL}"
    return f"""
    chain hide_loopback_source {{
        type filter hook output priority -101
        ip saddr 127.0.0.0/8 {ours} ct status dnat ct direction original ip saddr set 0.0.0.0
    }}
    chain restore_loopback_source {{
        {ours} ip saddr 0.0.0.0 ip saddr set ct original ip saddr
    }}
    chain hide_loopback_destination {{
        type filter hook prerouting priority -99
        ip daddr 127.0.0.0/8 {ours} ct status snat ct direction reply ip daddr set ct reply ip daddr
    }}
    chain restore_loopback_destination {{
        {ours} ct direction reply ip daddr set ct original ip saddr
    }}
"""


def _timeout_chains(follow: str, hold_port: str) -> str:
    """After everyone's translation, since a flow gets its timeouts once. `entering` has the node's input."""
    return f"""
    chain check_leaving {{
        type filter hook postrouting priority 200
        ct status ! confirmed goto leaving_first
    }}
    chain leaving_first {{
        ct direction reply accept
        ct label {SERVICE_LABEL} goto set_timeouts
        ip daddr @local_pods4 oif != lo goto set_timeouts
        ip6 daddr @local_pods6 oif != lo goto set_timeouts
        iif != 0 ct original ip saddr @local_pods4 goto set_timeouts
        iif != 0 ct original ip6 saddr @local_pods6 goto set_timeouts
    }}
    chain set_timeouts {{
        iif != 0 ct status snat {hold_port} accept
        {follow}
    }}
"""


def _sets(family: IpFamily) -> str:
    v, ip, address, frontend = family.version, family.ip, family.address, family.frontend_type
    to_number = f"typeof {ip} daddr . meta l4proto . udp dport : meta priority"
    return f"""
    set pods{v} {{ type ifname . {address}; }}
    set local_pods{v} {{ typeof {ip} saddr; flags interval; }}
    set peer_pods{v} {{ typeof {ip} saddr; flags interval; }}
    set peer_addresses{v} {{ typeof {ip} saddr; }}
    set tunnelled_addresses{v} {{ typeof {ip} saddr; }}
    set unmasqueraded{v} {{ typeof {ip} saddr; flags interval; }}
    set over_share{v} {{ typeof {ip} saddr; flags timeout; }}
    set tunnel_address{v} {{ typeof {ip} saddr; }}
    set tunnel_peers{v} {{ typeof {ip} saddr; }}
    map sources{v} {{ typeof iif : {ip} saddr; }}
    map route_sources{v} {{ typeof iif . {ip} daddr : {ip} saddr; flags interval; }}
    set own_addresses{v} {{ typeof {ip} saddr; }}
    set cluster_ips{v} {{ typeof {ip} saddr; }}
    set published{v} {{ type {frontend}; }}
    map sizes{v} {{ {to_number}; }}
    map backends{v} {{ type {frontend} . classid : {address} . inet_service; }}
    map {OUTSIDERS}sizes{v} {{ {to_number}; }}
    map {OUTSIDERS}backends{v} {{ type {frontend} . classid : {address} . inet_service; }}
    set dropping{v} {{ type {frontend}; }}
    set guarded{v} {{ type {frontend}; }}
    set admitted{v} {{ type {frontend} . {address}; flags interval; }}
    map affinity_ids{v} {{ {to_number}; }}
    map affinity_seconds{v} {{ {to_number}; }}
"""


def _service_chains(family: IpFamily) -> str:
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


def _choice_chains(family: IpFamily, audience: str) -> str:
    """They return only if there is no backend."""
    v, ip, frontend = family.version, family.ip, family.frontend
    translate = f"{HAS_PORTS} dnat {ip} to {frontend} . meta priority map @{audience}backends{v}"
    return f"""
    chain {audience}choose{v} {{
        meta priority set {frontend} map @affinity_ids{v} jump {audience}recall{v}
        meta priority set {frontend} map @{audience}sizes{v} meta priority vmap @pickers
        {translate}
        # The list may have shrunk since its size was read.
        meta priority set 0 {translate}
    }}
    # The token of a backend that has left the list finds nothing, and is forgotten.
    chain {audience}recall{v} {{
        meta priority set {family.affinity_key} map @affinity {translate}
        meta priority set {frontend} map @affinity_ids{v} delete @affinity {{ {family.affinity_key} : 0 }}
    }}
"""


def _source_chains(family: IpFamily, follow: str) -> str:
    """`follow` counts a new flow, and gives it our timeouts."""
    v, ip = family.version, family.ip
    keep = "\n".join(
        f"meta l4proto {protocol} meta priority set {family.dialled} map @affinity_seconds{v} "
        "meta priority vmap @keepers"
        for protocol in PROTOCOLS
    )
    from_loopback = "ip saddr 127.0.0.0/8 goto masquerade4" if v == 4 else ""
    return f"""
    chain entering{v} {{
        ct label {SERVICE_LABEL} {follow} goto remember{v}
        iif != lo {ip} saddr @local_pods{v} {follow} accept
    }}
    chain leaving{v} {{
        ct label {SERVICE_LABEL} goto to_backend{v}
        {ip} daddr @local_pods{v} oif != lo accept
        {ip} saddr @local_pods{v} goto guard_tunnel{v}
        # Only replies to our pod CIDR come back through the tunnel.
        oif @tunnel_link goto masquerade{v}
    }}
    chain to_backend{v} {{
        jump remember{v}
        oif lo accept
        udp dport @tunnel_port jump only_to_pods{v}
        oifname . {ip} saddr @pods{v} goto masquerade{v} comment "hairpin"
        # Between pods of a previous CNI it may be a hairpin, or the reply may stay on their bridge.
        iifname != "{POD_LINK_PREFIX}*" oifname != "{POD_LINK_PREFIX}*" jump among_old_pods{v}
        {ip} saddr @local_pods{v} accept
        {from_loopback}
        {ip} daddr != @local_pods{v} goto masquerade{v}
    }}
    chain among_old_pods{v} {{
        {ip} saddr @local_pods{v} {ip} daddr @local_pods{v} goto masquerade{v}
    }}
    chain remember{v} {{
        {keep}
        meta priority set 0
    }}
    chain guard_tunnel{v} {{
        udp dport @tunnel_port goto only_to_pods{v}
    }}
    chain pod_leaving{v} {{
        {ip} daddr @peer_pods{v} accept
        {ip} daddr @local_pods{v} accept
        {ip} daddr @peer_addresses{v} accept
        {ip} daddr @unmasqueraded{v} {ip} daddr != @tunnelled_addresses{v} accept
        oif @links goto masquerade{v}
    }}
"""


def _guard_chains(family: IpFamily) -> str:
    v, ip = family.version, family.ip
    return f"""
    # Conntrack does not translate what it finds invalid, so it would show an address that must not be seen.
    chain stray{v} {{
        {ip} saddr @local_pods{v} goto dropped_no_flow
        {ip} daddr @local_pods{v} goto dropped_no_flow
        meta priority set {family.frontend} map @sizes{v} goto dropped_no_flow
    }}
    # What a stranger sends to the node's own servers is the node's affair.
    chain no_room{v} {{
        {ip} saddr @local_pods{v} iif != lo goto dropped_flow_table_full
        {ip} daddr @local_pods{v} goto dropped_flow_table_full
        meta priority set {family.frontend} map @sizes{v} goto dropped_flow_table_full
    }}
    # Masquerade lends a known node's address, and with that, the tunnel port lets one send as any pod.
    chain only_to_pods{v} {{
        {ip} daddr != @local_pods{v} {ip} daddr != @peer_pods{v} goto dropped_tunnel_stranger
    }}
"""
