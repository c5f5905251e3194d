"""The chains that decide whether a flow is masqueraded, and choose its source address and port."""

from dataplane.kernel.netfilter.syntax import CLIENT_HASHES, HAS_PORTS, PROTOCOLS, IpFamily
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.nftables.ruleset.names import (
    SERVICE_LABEL,
)
from dataplane.state import NODE_PORTS

# How a masqueraded flow gets its source port, by the name of the chain. Without `fully-random` it keeps
# its own if that is free and within the range. Without a range, a privileged port stays one.
_PORT_CHOICES = {
    "any": "",
    "middle": f":1024-{NODE_PORTS.start - 1}",
    "high": f":{NODE_PORTS.stop}-65535",
    "other_middle": f":1024-{NODE_PORTS.start - 1} fully-random",
    "other_privileged": ":600-1023 fully-random",
    "other_high": f":{NODE_PORTS.stop}-65535 fully-random",
}


def decision_chains(family: IpFamily, set_timeouts: str) -> str:
    """Declares the chains that finish a new flow: they store its affinity, and decide on masquerade.

    `set_timeouts` holds the statements that count a new flow and give it our timeouts.
    """
    v, ip = family.version, family.ip
    update_affinity = "\n".join(
        f"meta l4proto {protocol} meta priority set {family.dialled} map @affinity_seconds{v} "
        "meta priority vmap @keepers"
        for protocol in PROTOCOLS
    )
    from_loopback = "ip saddr 127.0.0.0/8 goto masquerade4" if v == 4 else ""
    return f"""
    chain entering{v} {{
        ct label {SERVICE_LABEL} {set_timeouts} goto remember{v}
        iif != lo {ip} saddr @local_pods{v} {set_timeouts} accept
    }}
    chain leaving{v} {{
        ct label {SERVICE_LABEL} goto to_backend{v}
        {ip} daddr @local_pods{v} oif != lo accept
        {ip} saddr @local_pods{v} goto guard_tunnel{v}
        # Only replies to our pod CIDR come back through the tunnel.
        oifname @tunnel_link goto masquerade{v}
        oifname @wireguard_link {ip} saddr != @wireguard_sources{v} goto masquerade{v}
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
        {update_affinity}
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


def source_chains(family: IpFamily, label: int) -> str:
    """Declares the chains that masquerade a flow, and give it the conntrack label `label`.

    A port at which the node is reached, or may be one day, is kept for the pod that is reached there.
    The kernel's `masquerade` is the last resort, since it ends its flows whenever their link goes down.
    """
    v, ip = family.version, family.ip
    client_hash = f"jhash ct original {ip} saddr . ct original proto-src mod {CLIENT_HASHES} seed 0"
    choices = (
        f"""
    chain {name}_port{v} {{
        {guard} {ip} daddr != @peer_pods{v} snat {ip} to oif . {ip} daddr map @route_sources{v} {ports}
        {guard} snat {ip} to oif map @sources{v} {ports}
        {guard} snat {ip} to oifname map @own_link_sources{v} {ports}
        {guard} masquerade {"to" if ports else ""} {ports}
    }}"""
        for name, ports in _PORT_CHOICES.items()
        for guard in [HAS_PORTS if ports else ""]
    )
    return f"""
    chain masquerade{v} {{
        ct label set {label}
        {HAS_PORTS} goto choose_port{v}
        goto any_port{v}
    }}
    chain choose_port{v} {{
        {ip} saddr . meta l4proto . th sport @published{v} goto any_port{v}
        th sport < 1024 meta l4proto . th sport @taken_ports goto other_privileged_port{v}
        meta l4proto . th sport @taken_ports goto other_high_port{v}
        th sport < 1024 goto any_port{v}
        th sport < {NODE_PORTS.start} goto middle_port{v}
        meta l4proto tcp {client_hash} @clashed goto other_middle_port{v}
        goto high_port{v}
    }}
    # A bare ACK for a SYN: the server has that port in use still. The client resets it and asks again,
    # but after a second clash it would wait a second, so then it gets a port from the emptier range.
    chain note_clash{v} {{
        meta nfproto ipv{v} meta l4proto tcp add @clashed {{ {client_hash} }}
    }}{"".join(choices)}
"""
