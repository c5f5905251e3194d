"""Peers that come and go change only their own elements."""

import random
from ipaddress import ip_address, ip_network
from itertools import pairwise

import pytest

from dataplane.address_kinds import OUTSIDE, PEER, AddressKinds
from dataplane.kernel.netfilter.command import run_nft
from dataplane.nftables.peers import PeerElements
from dataplane.nftables.table import DELETION
from dataplane.state import LocalNode, PeerPath

pytestmark = pytest.mark.long

NO_NODE = LocalNode((), frozenset(), (), None, frozenset())


def path(number, length=24):
    cidrs = (
        ip_network((f"10.{number >> 8}.{number & 255}.0", length), strict=False),
        ip_network(f"fd00:{number:x}::/32"),
    )
    address = ip_address("172.20.0.0") + number
    return PeerPath(cidrs, (ip_address("fd20::") + number,), address, (address,))


def test_a_peer_among_thousands_takes_a_few_commands():
    peers = PeerElements()
    peers.update({str(number): path(number) for number in range(3000)})
    assert len(peers.update({"new": path(3000)}).splitlines()) == 7
    assert peers.update({"new": path(3000), "unknown": None}) == ""


def test_a_place_lasts_until_its_last_peer_goes():
    peers, packed = PeerElements(), ip_address("10.0.7.9").packed
    peers.update({"one": path(7), "twin": path(7)})
    for name, place in (("one", PEER), ("twin", OUTSIDE)):
        peers.update({name: None})
        assert AddressKinds(NO_NODE, peers.prefixes)[packed] == place


def test_after_any_changes_the_kernel_holds_what_a_fresh_start_writes(node, start, scripts):
    def peer_sets():
        names = ("peer_pods4", "peer_pods6", "peer_addresses6", "tunnelled_addresses4", "tunnel_peers4")
        return [
            sorted(node.run("nft", f"list set inet dataplane {name}").replace(",", " ").split())
            for name in names
        ]

    chance, paths, backend = random.Random(5), {}, start()
    backend.activate()
    for _ in range(40):
        changes = {
            str(chance.randrange(8)): chance.choice([None, *(path(chance.randrange(8), n) for n in (23, 24))])
            for _ in range(2)
        }
        paths |= changes
        backend.update_peers(changes)
    assert sum("hook" in script for script in scripts) == 1, "a change failed, and the table was replaced"
    changed = peer_sets()
    run_nft(DELETION)
    fresh = start()
    fresh.update_peers(paths)
    fresh.activate()
    assert peer_sets() == changed
    assert all("elements" in listing for listing in changed)


def test_ranges_cover_exactly_the_pod_cidrs_however_those_overlap():
    chance, peers, cidrs = random.Random(6), PeerElements(), {}
    for _ in range(500):
        name, cidr = (
            f"peer-{chance.randrange(12)}",
            ip_network((2**32 - chance.randint(1, 64), chance.randint(28, 32)), strict=False),
        )
        cidrs[name] = chance.choice([(), (cidr,), (cidr,)])
        peers.update({name: PeerPath(cidrs[name], (), None) if cidrs[name] else None})
        ranges = [[int(ip_address(end)) for end in text.split("-")] for text in peers.all()["peer_pods4"]]
        covered = [address for first, last in ranges for address in range(first, last + 1)]
        assert covered == sorted({int(address) for own in cidrs.values() for each in own for address in each})
        assert all(before[1] + 1 < after[0] for before, after in pairwise(ranges))
