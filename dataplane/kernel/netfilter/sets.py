"""The elements of sets and maps, and the commands that change them."""

import re
import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, collapse_addresses

from dataplane.addresses import SOCKET_FAMILY, Address, Network
from dataplane.errors import DataplaneError

Elements = defaultdict[str, dict[str, str]]
"""By the name of a set or map, its keys and their values in nft's language. A set's values are empty."""

PLAIN_LINK_NAME = re.compile(r"[\w.-]{1,15}", re.ASCII)


def no_elements() -> Elements:
    return defaultdict(dict)


def text_of(address: Address) -> str:
    """Formats an address. It is faster than `str`, and leaves out an IPv6 scope, which can be any text."""
    return socket.inet_ntop(SOCKET_FAMILY[address.version], address.packed)


def quoted_link(name: str) -> str:
    if not PLAIN_LINK_NAME.fullmatch(name):  # nft's strings have no escapes
        raise DataplaneError(f"{name!r} cannot be the name of a pod's link")
    return f'"{name}"'


def element_additions(table: str, elements: Elements) -> str:
    return "".join(_add(name, members, table) for name, members in elements.items())


def element_changes(table: str, old: Elements, new: Elements, range_sets: Collection[str] = ()) -> str:
    """Returns the commands that turn `old` into `new`. A changed set of `range_sets` is filled anew."""
    commands = []
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, {}), new.get(name, {})
        if name in range_sets and before != after:
            kind = "map" if any((before or after).values()) else "set"
            commands += [f"flush {kind} {table} {name}\n", _add(name, after, table)]
            continue
        if gone := [key for key, value in before.items() if after.get(key) != value]:
            commands.append(f"delete element {table} {name} {{ {', '.join(gone)} }}\n")
        added = {key: value for key, value in after.items() if before.get(key) != value}
        commands.append(_add(name, added, table))
    return "".join(commands)


def _add(name: str, members: Mapping[str, str], table: str) -> str:
    listed = ",\n".join(f"{key} : {value}" if value else key for key, value in members.items())
    return f"add element {table} {name} {{ {listed} }}\n" if members else ""


def disjoint(networks: Collection[Network], version: int) -> list[str]:
    """Returns the networks of one family as text, merged, since the kernel refuses ranges that overlap."""
    merged: Iterable[Network]
    if version == 4:
        merged = collapse_addresses(each for each in networks if isinstance(each, IPv4Network))
    else:
        merged = collapse_addresses(each for each in networks if isinstance(each, IPv6Network))
    return [f"{text_of(network.network_address)}/{network.prefixlen}" for network in merged]
