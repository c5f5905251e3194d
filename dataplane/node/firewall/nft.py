"""Reading nftables over netlink. That includes the rules of iptables-nft."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise

from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.nlmsg import Attributes, attribute_list, attributes, pack_attribute, text
from dataplane.node.firewall.rules import (
    DATA_VALUE,
    BaseChain,
    KeyRange,
    NetfilterHook,
    Rule,
    RuleExpression,
    VerdictCode,
    verdict_in,
)

FAMILIES = {1: "inet", 5: "netdev", socket.AF_INET: "ip", socket.AF_INET6: "ip6"}

_GET_TABLES, _GET_CHAINS, _GET_RULES, _GET_SET, _GET_ELEMENTS = 0xA01, 0xA04, 0xA07, 0xA0A, 0xA0D
_TABLE, _TABLE_FLAGS, _DORMANT = 1, 2, 1
_CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE, _HOOK_NUMBER, _HOOK_PRIORITY = 3, 4, 5, 7, 1, 2
_RULE_CHAIN, _RULE_EXPRESSIONS, _EXPRESSION_NAME, _EXPRESSION_DATA = 2, 4, 1, 2
_SET_NAME, _SET_FLAGS, _INTERVALS, _CONCATENATED = 2, 3, 0x4, 0x80
_ELEMENTS, _KEY, _DATA, _ELEMENT_FLAGS, _KEY_END, _ENDS_INTERVAL = 3, 1, 2, 3, 10, 1
_INET_INGRESS = 5
_MOST_ELEMENTS = 10_000
_BASE_CHAIN_TYPES = (b"filter\0", b"nat\0", b"route\0")
_TYPE_ATTRIBUTES = tuple(pack_attribute(_CHAIN_TYPE, kind) for kind in _BASE_CHAIN_TYPES)


class NftTable:
    """One nftables table, whose rules and sets are read on demand."""

    is_legacy = False

    def __init__(self, family: int, name: str) -> None:
        self.family, self.name = FAMILIES[family], name
        self._family = family
        self._rules: dict[str, list[Rule]] = {}
        self._elements: dict[str, list[KeyRange] | None] = {}

    def rules(self, chain: str) -> list[Rule]:
        if chain not in self._rules:
            found = nfnetlink.dump(_GET_RULES, self._family, self._selectors(_RULE_CHAIN, chain))
            self._rules[chain] = [_rule(attributes(message.body)) for message in found]
        return self._rules[chain]

    def elements(self, name: str) -> list[KeyRange] | None:
        if name not in self._elements:
            self._elements[name] = self._read_set(self._selectors(_SET_NAME, name))
        return self._elements[name]

    def _selectors(self, kind: int, name: str) -> bytes:
        """The attributes that name a chain or set of this table. Names need not be UTF-8."""
        names = ((_TABLE, self.name), (kind, name))
        return b"".join(pack_attribute(kind, os.fsencode(name) + b"\0") for kind, name in names)

    def _read_set(self, selectors: bytes) -> list[KeyRange] | None:
        flags = _number(attributes(nfnetlink.get(_GET_SET, self._family, selectors).body), _SET_FLAGS)
        entries = (
            attributes(entry)
            for message in nfnetlink.dump(_GET_ELEMENTS, self._family, selectors)
            for _, entry in attribute_list(attributes(message.body).get(_ELEMENTS, b""))
        )
        if len(found := list(islice(entries, _MOST_ELEMENTS + 1))) > _MOST_ELEMENTS:
            return None
        keyed = [entry for entry in found if _KEY in entry]
        has_bounds = flags & _INTERVALS and not flags & _CONCATENATED
        elements = list(_between_bounds(keyed) if has_bounds else map(_element, keyed))
        # `*` has no key, and counts only where no other element does.
        return elements + [_element(entry) for entry in found if _KEY not in entry]


def base_chains() -> list[BaseChain]:
    """The base chains that IP packets pass.

    The kernel can only list every chain, which takes a second for 100,000. What is read stays true for as
    long as `readback.generation()` stays what it was before.
    """
    tables = {
        (family, name): NftTable(family, name)
        for family, body in nfnetlink.dump(_GET_TABLES, socket.AF_UNSPEC)
        if family in FAMILIES and not _number(table := attributes(body), _TABLE_FLAGS) & _DORMANT
        for name in [text(table[_TABLE])]
    }
    filtering, translating, routing = _TYPE_ATTRIBUTES
    found = []
    for family, body in nfnetlink.dump(_GET_CHAINS, socket.AF_UNSPEC):
        if filtering in body or translating in body or routing in body:  # decoding all would be slow
            chain = attributes(body)
            with suppress(KeyError, ValueError):  # of another family, or on a link's egress
                found.append(_base_chain(tables[family, text(chain[_TABLE])], chain))
    return found


def has_bridge_tables() -> bool:
    """Whether there are bridge tables of nft, or of ebtables unless it is the legacy one."""
    with suppress(OSError):  # a kernel without nftables
        return any(nfnetlink.dump(_GET_TABLES, socket.AF_BRIDGE))
    return False


def chain_names() -> Iterator[tuple[str, str, str]]:
    """The family, table and name of every chain for IP."""
    for family, body in nfnetlink.dump(_GET_CHAINS, socket.AF_UNSPEC):
        if family in FAMILIES:
            chain = attributes(body)
            yield FAMILIES[family], text(chain[_TABLE]), text(chain[_CHAIN_NAME])


def _base_chain(table: NftTable, chain: Attributes) -> BaseChain:
    hook = attributes(chain[_CHAIN_HOOK])
    return BaseChain(
        table,
        text(chain[_CHAIN_NAME]),
        _hook_of(table.family, _number(hook, _HOOK_NUMBER)),
        int.from_bytes(hook[_HOOK_PRIORITY], "big", signed=True),
        text(chain[_CHAIN_TYPE]),
        VerdictCode(_number(chain, _CHAIN_POLICY)),
    )


def _hook_of(family: str, number: int) -> NetfilterHook:
    """The hook with this number. A link's ingress counts as prerouting, which it comes just before."""
    if family == "netdev":
        return {0: NetfilterHook.PREROUTING}[number]
    return NetfilterHook.PREROUTING if number == _INET_INGRESS else NetfilterHook(number)


def _rule(rule: Attributes) -> Rule:
    parts = (attributes(packed) for _, packed in attribute_list(rule.get(_RULE_EXPRESSIONS, b"")))
    return tuple(
        RuleExpression(text(part[_EXPRESSION_NAME]), attributes(part.get(_EXPRESSION_DATA, b"")))
        for part in parts
    )


def _element(entry: Attributes) -> KeyRange:
    first, last = (attributes(entry.get(kind, b"")).get(DATA_VALUE, b"") for kind in (_KEY, _KEY_END))
    return KeyRange(first, last or first, verdict_in(entry.get(_DATA, b"")))


def _between_bounds(entries: list[Attributes]) -> Iterator[KeyRange]:
    """Join an interval set's bounds into ranges.

    The kernel holds an interval as its first key, and the first key after it unless there is none.
    """
    bounds = sorted(
        ((_element(entry), not _number(entry, _ELEMENT_FLAGS) & _ENDS_INTERVAL) for entry in entries),
        key=lambda bound: (bound[0].first, bound[1]),
    )
    for bound, following in pairwise([*bounds, None]):
        if bound and bound[1]:
            size = len(bound[0].first)
            end = int.from_bytes(following[0].first, "big") if following else 256**size
            yield bound[0]._replace(last=(end - 1).to_bytes(size, "big"))


def _number(parts: Attributes, kind: int) -> int:
    return int.from_bytes(parts.get(kind, b""), "big")
