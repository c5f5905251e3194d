"""The chains that choose a masqueraded flow's source address and port."""

from dataplane.kernel.netfilter.syntax import CLIENT_HASHES, HAS_PORTS, IpFamily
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


def masquerade_chains(family: IpFamily, label: int) -> str:
    """A port at which the node is reached, or may be one day, is only for the pod that is reached there."""
    v, ip = family.version, family.ip
    client_hash = f"jhash ct original {ip} saddr . ct original proto-src mod {CLIENT_HASHES} seed 0"
    choices = (
        f"""
    chain {name}_port{v} {{
        {guard} {ip} daddr != @peer_pods{v} snat {ip} to oif . {ip} daddr map @route_sources{v} {ports}
        {guard} snat {ip} to oif map @sources{v} {ports}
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
