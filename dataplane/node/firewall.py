"""Finding chains of others that drop forwarded packets. No rule of ours could overrule them."""

import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER

from dataplane.nftables.command import find_tool
from dataplane.node import nlmsg
from dataplane.node.nlmsg import Attributes, attribute_list, attributes, pack_attribute, text
from dataplane.problems import Problems

# From linux/netfilter/nf_tables.h. Numbers are big-endian there.
_NFGENMSG = struct.Struct("=B3x")  # family
_GET_CHAINS, _GET_RULES = 0xA04, 0xA07
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _HOOK_NUMBER = 1, 3, 4, 5, 1
_RULE_TABLE, _RULE_CHAIN, _RULE_EXPRESSIONS = 1, 2, 4
_EXPRESSION_NAME, _EXPRESSION_DATA, _TARGET_NAME = 1, 2, 1
_IMMEDIATE_DATA, _DATA_VERDICT, _VERDICT_CODE = 2, 2, 1
_FORWARD, _DROP = (2).to_bytes(4, "big"), bytes(4)
_FAMILIES = {1: "inet", socket.AF_INET: "ip", socket.AF_INET6: "ip6"}

LEGACY_TABLE_LISTS = {"iptables-legacy": "ip_tables_names", "ip6tables-legacy": "ip6_tables_names"}
_LEGACY_POLICY = "-P FORWARD DROP"
_LEGACY_DROPS = (_LEGACY_POLICY, "-A FORWARD -j DROP", "-A FORWARD -j REJECT")

# kube-proxy can leave 100,000 chains to read, so looking takes at most this share of the time.
_SHARE_OF_TIME = 0.002
_LONGEST_PAUSE_SECONDS = 60.0

HARM = "drops forwarded packets by default; pods lose the traffic that it does not accept"


class DroppingChain(NamedTuple):
    """`family` is nftables', or names a legacy iptables. Unless `by_policy`, a rule drops everything."""

    family: str
    table: str
    name: str
    by_policy: bool

    @property
    def is_legacy(self) -> bool:
        return self.family in LEGACY_TABLE_LISTS

    def __str__(self) -> str:
        if self.is_legacy:
            return f"chain {self.name} of {self.family}'s {self.table} table"
        return f"chain {self.name} of table {self.family} {self.table}"


class FirewallCheck:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._due = time.monotonic()

    def run(self) -> None:
        """Cheap enough to call every few seconds."""
        if (start := time.monotonic()) < self._due:
            return
        self._problems.set("forward drop", *(f"{chain} {HARM}" for chain in dropping_chains()))
        self._due = start + min((time.monotonic() - start) / _SHARE_OF_TIME, _LONGEST_PAUSE_SECONDS)


def dropping_chains() -> list[str]:
    return list(map(str, find_dropping_chains()))


def find_dropping_chains() -> list[DroppingChain]:
    """Those on the forward hook that drop whatever no rule of theirs accepts."""
    found: list[DroppingChain] = []
    with suppress(OSError):  # a kernel without nftables has no such chains
        found += _in_nftables()
    with suppress(OSError, subprocess.TimeoutExpired):
        found += _in_legacy_iptables()
    return found


def nftables_chains() -> Iterator[tuple[str, str, str]]:
    """Family, table and name of every chain for IP."""
    for (family,), chain in nlmsg.dump(_GET_CHAINS, _NFGENMSG, protocol=NETLINK_NETFILTER):
        if family in _FAMILIES:
            yield _place_of(family, chain)


def _place_of(family: int, chain: Attributes) -> tuple[str, str, str]:
    return _FAMILIES[family], text(chain[_CHAIN_TABLE]), text(chain[_CHAIN_NAME])


def _in_nftables() -> Iterator[DroppingChain]:
    for (family,), chain in nlmsg.dump(_GET_CHAINS, _NFGENMSG, protocol=NETLINK_NETFILTER):
        hook = attributes(chain.get(_CHAIN_HOOK, b"")).get(_HOOK_NUMBER)
        if family in _FAMILIES and hook == _FORWARD and _drops_the_rest(family, chain):
            yield DroppingChain(*_place_of(family, chain), chain.get(_CHAIN_POLICY) == _DROP)


def _drops_the_rest(family: int, chain: Attributes) -> bool:
    if chain.get(_CHAIN_POLICY) == _DROP:
        return True
    place = pack_attribute(_RULE_TABLE, chain[_CHAIN_TABLE]) + pack_attribute(_RULE_CHAIN, chain[_CHAIN_NAME])
    rules = nlmsg.dump(
        _GET_RULES, _NFGENMSG, header=bytes([family]), selectors=place, protocol=NETLINK_NETFILTER
    )
    return any(_drops_everything(rule) for _, rule in rules)


def _drops_everything(rule: Attributes) -> bool:
    for _, packed in attribute_list(rule.get(_RULE_EXPRESSIONS, b"")):
        expression = attributes(packed)
        name, data = text(expression[_EXPRESSION_NAME]), attributes(expression.get(_EXPRESSION_DATA, b""))
        if name == "immediate":
            verdict = attributes(data.get(_IMMEDIATE_DATA, b"")).get(_DATA_VERDICT, b"")
            return attributes(verdict).get(_VERDICT_CODE) == _DROP
        if name not in ("counter", "log"):
            return name == "reject" or (name == "target" and text(data.get(_TARGET_NAME)) == "REJECT")
    return False


def _in_legacy_iptables() -> Iterator[DroppingChain]:
    for program, table_list in LEGACY_TABLE_LISTS.items():
        # Asking for a table that is not there would create it.
        if "filter" in Path("/proc/thread-self/net", table_list).read_text() and (tool := find_tool(program)):
            listed = subprocess.run([tool, "-S", "FORWARD"], capture_output=True, timeout=5).stdout
            lines = listed.decode(errors="replace").splitlines()
            if any(line.startswith(_LEGACY_DROPS) for line in lines):
                yield DroppingChain(program, "filter", "FORWARD", _LEGACY_POLICY in lines)
