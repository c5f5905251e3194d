"""The table of masquerade's sources gives what the routes say, on both backends."""

import random
from ipaddress import IPv4Address, IPv4Network, ip_address, ip_network

import pytest

from dataplane.kernel.rtnl_read import RouteEntry
from dataplane.nftables import elements
from dataplane.node.route_sources import route_sources
from dataplane.state import LocalNode, Uplink

ADDRESSES = [IPv4Address(f"192.0.2.{number}") for number in (1, 2, 3)]


def link_with(routes, addresses, ask_kernel):
    usual = addresses[0]
    return Uplink(
        "eth0", 2, "", 1500, (usual,), tuple(route_sources(usual, addresses, routes, (), ask_kernel))
    )


def as_nftables_has_it(link, address):
    table = elements.of_node(LocalNode((), frozenset(), (link,), None, frozenset()))["route_sources4"]
    ranges = {tuple(map(ip_address, key.split(" . ")[1].split("-"))): value for key, value in table.items()}
    found = [ip_address(value) for (first, last), value in ranges.items() if first <= address <= last]
    assert len(found) <= 1
    return found[0] if found else link.sources[0]


@pytest.mark.parametrize("seed", range(20))
def test_random_routes(seed):
    chance = random.Random(seed)
    networks = {
        IPv4Network((0x0A000000 + chance.randrange(256), chance.randint(24, 32)), strict=False)
        for _ in range(12)
    }
    wanted = {network: chance.choice(ADDRESSES) for network in (IPv4Network("0.0.0.0/0"), *sorted(networks))}

    def kernel(address):
        return wanted[max((each for each in wanted if address in each), key=lambda each: each.prefixlen)]

    routes = [
        RouteEntry(each, 254, 0, (2,), source + 100, chance.choice([None, source]))
        for each, source in wanted.items()
    ]
    link = link_with(routes, ADDRESSES, kernel)
    for address in (*IPv4Network("10.0.0.0/24"), IPv4Address("203.0.113.1")):
        assert link.source_towards(address) == as_nftables_has_it(link, address) == kernel(address), address


def test_ipv6_chooses_within_one_route():
    local, first, second = addresses = [*map(ip_address, ("fd00::1", "2001:db8:a::1", "2a00:1::1"))]

    def kernel(address):
        if address in ip_network("fc00::/7"):
            return local
        return min((first, second), key=lambda source: int(source) ^ int(address))

    link = link_with([RouteEntry(ip_network("::/0"), 254, 0, (2,), None, None)], addresses, kernel)
    for destination, source in (("fdff::9", local), ("2001:4860::8", first), ("2a03::1", second)):
        assert link.source_towards(ip_address(destination)) == source
