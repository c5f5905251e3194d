"""Services and Nodes in bulk. Nothing is behind their addresses, apart from those of `probed`."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from control.lab import objects
from control.lab.objects import Manifest

PORT = 5201
ENDPOINTS = 2
PROBED_ADDRESS = "10.96.0.80"

_TCP = [{"protocol": "TCP", "port": PORT}]


def services(count: int) -> Iterator[Manifest]:
    """That many Services, each with one IPv4 address, one port and a slice."""
    for number in range(count):
        addresses = (IPv4Address("10.128.0.0") + number * ENDPOINTS + each for each in range(ENDPOINTS))
        endpoints = [objects.endpoint(str(address), f"far-{number % 500}") for address in addresses]
        yield objects.service(f"service-{number}", [str(IPv4Address("10.96.1.0") + number)], _TCP)
        yield objects.endpoint_slice(f"service-{number}", 4, endpoints, _TCP)


def probed(backend: str, port: int) -> tuple[Manifest, Manifest]:
    """A Service that is listed after all others, and its slice."""
    return (
        objects.service("the-last", [PROBED_ADDRESS], [{"protocol": "UDP", "port": PORT}]),
        objects.endpoint_slice("the-last", 4, [backend], [{"protocol": "UDP", "port": port}]),
    )


def node(number: int) -> Manifest:
    """A dual-stack Node on none of the lab's links, which is therefore reached through the tunnel."""
    addresses = [IPv4Address("172.20.0.1") + number, IPv6Address("fd00:20::1") + number]
    pod_cidrs = [
        IPv4Network((IPv4Address("10.128.0.0") + (number << 8), 24)),
        IPv6Network((IPv6Address("fd00:128::") + (number << 64), 64)),
    ]
    return objects.node(f"far-{number}", list(map(str, addresses)), list(map(str, pod_cidrs)))


def nodes(count: int) -> Iterator[Manifest]:
    return map(node, range(count))
