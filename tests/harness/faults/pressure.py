"""Tables that run full."""

import itertools
import socket
import struct
import sys
import time
from contextlib import ExitStack, closing
from ipaddress import IPv4Address, IPv6Address, IPv6Network

from control.lab import objects
from control.lab.traffic import eventually
from dataplane.ebpf import dump
from dataplane.ebpf.maps import Map, MapFullError
from dataplane.kernel.netfilter import conntrack
from dataplane.layout import MAPS
from tests.harness import flood
from tests.harness.agents import status
from tests.harness.faults.churn import absent_node, persistently
from tests.harness.faults.cluster import AFFINITIES, MAX_FLOWS, PATIENCE, PORT, allowing, service

_FILLER = IPv6Address("2001:db8:f111::")
_UNUSED_NUMBERS = 1 << 30
_EMPTIED_BY_THE_AGENT = ("edges", "learned")
_LARGEST_FLOOD = 300_000


def fill_every_map(storm, chance):
    """Fill the maps with unused entries while the churn asks for room. What is in force must stay so."""
    lab, (site,) = storm.cluster.lab, [site for site in storm.cluster.sites if site.backend == "ebpf"]
    addresses = [f"10.250.{high}.{low}" for high, low in itertools.product(range(4), range(1, 151))]
    too_much = (
        service("too-much", 60, [PORT]),  # with more endpoints than the array `backends` holds
        objects.endpoint_slice("too-much", 4, addresses, [PORT]),
        objects.endpoint_slice("too-much", 4, addresses, [PORT + 1], name="too-much-more"),
        objects.network_policy("too-much", {"role": "server"}, ingress=[allowing(chance.randint(1, 999))]),
        absent_node(60),
    )
    _use_up_affinities(storm.cluster)
    logged = len(site.node.agent_log())
    with ExitStack() as stack:
        stack.callback(persistently, lab.delete, *too_much)
        in_force = dict(dump.entries(site.node.bpffs_dir, "settings"))[0]["policy_version"]
        for name, spec in MAPS.items():
            if "array" not in spec.type and not name.startswith("flow"):  # the flood fills those
                _fill(stack, stack.enter_context(closing(Map(site.node.bpffs_dir, name))), in_force)
        persistently(lab.apply, *too_much)
        eventually(lambda: any("is full" in line for line in status(site.node)["problems"]), PATIENCE)
        time.sleep(chance.uniform(1, 3))
        storm.allowed.wait_for_all()
    # Now and then the churn frees just enough room for the agent to fail closed, as it then must.
    if "the pods with the largest rules are closed" in site.node.agent_log()[logged:]:
        storm.allowed.wait_for_all()
        assert not [each for each in storm.allowed.take_failures() if "TimeoutError" not in each]


def _fill(stack, pinned, version):
    size = pinned.spec.key.size
    full_length = 8 * (size - 4) if pinned.spec.type == "lpm_trie" else 0
    blank = pinned.spec.key.decode(struct.pack("=I", full_length).ljust(size, b"\0"))
    is_emptied = pinned.spec.type == "lru_hash" or pinned.spec.name in _EMPTIED_BY_THE_AGENT
    # One that evicts never says that it is full, and the agent may prune any other meanwhile.
    for number in range(pinned.capacity + 1 if is_emptied else 4 * pinned.capacity):
        key = pinned.spec.key.encode(_filler(blank, number, version))
        try:
            pinned.write_raw(key, bytes(pinned.spec.value.size))
        except MapFullError:
            return
        stack.callback(pinned.write_raw, key, None)
    assert is_emptied, f"{pinned.spec.name} did not run full"


def _filler(blank, number, version):
    """A key like `blank` that is different for each number, and that the agent can decode."""
    if not isinstance(blank, dict):
        return _FILLER + number if blank is None else _UNUSED_NUMBERS + number
    chosen = {
        "version": version,
        "protocol": socket.IPPROTO_TCP,
        "network": IPv6Network(_FILLER + number),
        **dict.fromkeys(("ifindex", "ruleset", "port_table", "table"), _UNUSED_NUMBERS + number),
    }
    nested = {name: value for name, value in blank.items() if value is None or isinstance(value, dict)}
    return blank | chosen | {name: _filler(value, number, version) for name, value in nested.items()}


def _use_up_affinities(cluster):
    """Connect from more clients than either backend remembers, in ranges that only the lab's outside has."""
    clients = (IPv4Address("198.51.100.0"), IPv6Address("2001:db8:c::"))
    for site, first, number in itertools.product(cluster.sites, clients, range(AFFINITIES)):
        with cluster.lab.outside.socket(first.version, socket.SOCK_DGRAM) as client:
            client.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
            client.bind((str(first + number), 0))
            client.sendto(b"", (site.node.address(first.version), cluster.sticky.node_port))


def flood_flow_table(storm, site, chance):
    """Flood the flow table. New connections may suffer, but no established one.

    Conntrack's size is the machine's to set, so only a long run fills that, and not while it judges memory.
    """
    targets = [*storm.cluster.other(site).client.addresses.values(), *storm.cluster.lab.internet.values()]
    flows = 3 * MAX_FLOWS
    if site.backend == "netlink" and storm.kills_agents and chance.random() < 0.3:
        flows += min(conntrack.capacity(), _LARGEST_FLOOD)
    with storm.allowed.outage():
        site.client.run(sys.executable, flood.__file__, "udp", str(flows // len(targets)), *targets)
        if site.backend == "ebpf":
            assert status(site.node)["flows"]["live"] > 0.8 * MAX_FLOWS


def nodes_with_flood(storm):
    """The nodes that still hold flows of a flood."""

    def has_flood(node):
        listing = node.dpctl("flows", "--active", f"--port={flood.PORTS[0]}", "-o", "json")
        assert listing.returncode == 0, listing.stderr
        return listing.stdout

    return [node.name for node in storm.nodes if has_flood(node)]
