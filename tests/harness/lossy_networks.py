"""Networks and firewalls that drop some packets, and what an agent's probes make of them."""

from contextlib import contextmanager

from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE
from tests.harness.world import query

POD_ADDRESSES = {4: "10.244.0.0/16", 6: "fd00:10:244::/48"}


@contextmanager
def rules(host, family, hook, *lines):
    table = f"table {family} fault"
    body = "\n".join([f"type filter hook {hook} priority 0", *lines])
    host.run("nft", "-f", "-", stdin=f"{table} {{\nchain fault {{\n{body}\n}}\n}}\n")
    try:
        yield
    finally:
        host.run("nft", f"delete {table}")


def on_the_switch(world, *lines):
    """Put nftables rules on the switch, whose ports have the names of their hosts."""
    return rules(world.lab.topology.switch, "bridge", "forward", *lines)


def pod_addresses(field, families=(4, 6)):
    return [f"{'ip6' if family == 6 else 'ip'} {field} {POD_ADDRESSES[family]}" for family in families]


def in_a_cloud(world):
    return on_the_switch(world, *(f"{m} drop" for field in ("saddr", "daddr") for m in pod_addresses(field)))


def behind_a_firewall(node):
    """Put a firewall on the node that admits nothing new but the tunnel."""
    admitted = (
        "ct state established,related",
        "iif lo",
        "udp dport 8473",
        "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert }",
    )
    return rules(node, "inet", "input", *(f"{match} accept" for match in admitted), "drop")


def without_icmp(node):
    """Drop the ICMP that reaches the node, apart from neighbour discovery."""
    return rules(node, "inet", "input", "meta l4proto icmp drop", "icmpv6 type < 133 drop")


def found(node, peer, field):
    """A field of `dpctl nodes`, for each of the peer's pod CIDRs."""
    (record,) = (record for record in query(node, "nodes") if record["name"] == peer.name)
    return [route[field] for route in record["routes"]]


def wait_until_found(node, peer, **expected):
    def check():
        assert {field: found(node, peer, field) for field in expected} == expected
        return True

    eventually(check, PATIENCE)


def wait_until_agreed(world, *ways):
    for node, peer in ((world.n1, world.n2), (world.n2, world.n1)):
        wait_until_found(node, peer, path=list(ways))
