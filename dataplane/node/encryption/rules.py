"""The routing rules of encryption. They keep ahead of others' rules, which could lead past WireGuard."""

import errno
from collections.abc import Collection, Iterable, Iterator
from ipaddress import ip_network
from typing import Any, NamedTuple

from pyroute2 import IPRoute

from dataplane.addresses import DEFAULT_ROUTE, SOCKET_FAMILY, Network
from dataplane.errors import DataplaneError
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import LOCAL_TABLE, MAIN_TABLE
from dataplane.kernel.tags import FROM_PODS_TABLE, ROUTE_PROTOCOL, TO_PODS_TABLE

LAST_PRIORITY = 218
CLEAR_MARK = 0xD9A7C1EA  # of a packet that skips the table for what pods send; see guard.py

_PRIORITIES = 3


class Rule(NamedTuple):
    """A routing rule. `mark` is 0 if it matches any."""

    priority: int
    table: int
    source: Network
    mark: int = 0

    @property
    def is_ours(self) -> bool:
        return self.table in (TO_PODS_TABLE, FROM_PODS_TABLE) or self.mark == CLEAR_MARK


def ensure_rules(iproute: IPRoute, versions: Iterable[int], pod_cidrs: Collection[Network]) -> None:
    """Write the rules. Raises, after writing them, if another's rule cannot be preceded."""
    foreign = (
        each.priority
        for each, protocol in _read(iproute)
        if protocol != ROUTE_PROTOCOL and each.table != LOCAL_TABLE
    )
    earliest = min([*foreign, LAST_PRIORITY + 1])
    first = max(earliest - _PRIORITIES, 1)
    wanted = {Rule(first + 2, FROM_PODS_TABLE, cidr) for cidr in pod_cidrs}
    for anywhere in (ip_network(DEFAULT_ROUTE[version]) for version in versions):
        wanted |= {Rule(first, TO_PODS_TABLE, anywhere), Rule(first + 1, MAIN_TABLE, anywhere, CLEAR_MARK)}
    write_rules(iproute, wanted)
    if earliest <= _PRIORITIES:
        raise DataplaneError(
            f"a routing rule with priority {earliest} may lead past WireGuard: raise it above {_PRIORITIES}"
        )


def read_rules(iproute: IPRoute) -> set[Rule]:
    return {rule for rule, protocol in _read(iproute) if protocol == ROUTE_PROTOCOL and rule.is_ours}


def write_rules(iproute: IPRoute, wanted: Collection[Rule]) -> None:
    """Make our rules equal to `wanted`. New ones come first, so that none is ever missing."""
    with explained("write the routing rules of encryption", tolerate=(errno.ENOENT,)):
        found = read_rules(iproute)
        for rule in sorted(set(wanted) - found, key=lambda each: each.priority):
            iproute.rule("add", **_arguments(rule))
        for rule in found.difference(wanted):
            iproute.rule("del", **_arguments(rule))


def _read(iproute: IPRoute) -> Iterator[tuple[Rule, int | None]]:
    """Yield every rule, with the protocol that tells who made it."""
    for version, family in SOCKET_FAMILY.items():
        for each in iproute.get_rules(family=family):
            address = each.get("FRA_SRC")
            source = ip_network(
                (address, each["src_len"]) if address else DEFAULT_ROUTE[version], strict=False
            )
            priority, table, mark = (
                each.get(name) or 0 for name in ("FRA_PRIORITY", "FRA_TABLE", "FRA_FWMARK")
            )
            yield Rule(priority, table, source, mark), each.get("FRA_PROTOCOL")


def _arguments(rule: Rule) -> dict[str, Any]:
    priority, table, source, mark = rule
    return {
        "family": SOCKET_FAMILY[source.version],
        "priority": priority,
        "table": table,
        "protocol": ROUTE_PROTOCOL,
        **({"src": str(source.network_address), "src_len": source.prefixlen} if source.prefixlen else {}),
        **({"fwmark": mark} if mark else {}),
    }
