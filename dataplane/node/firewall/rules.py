"""Chains and rules as plain values, in the terms of linux/netfilter/nf_tables.h.

Legacy iptables is given in the same terms, as iptables-nft would have written its rules.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

from dataplane.kernel.nlmsg import Attributes, attributes, text

IMMEDIATE_DATA, DATA_VALUE, DATA_VERDICT, VERDICT_CODE, VERDICT_CHAIN = 2, 1, 2, 1, 2
EXTENSION_NAME, EXTENSION_REVISION, EXTENSION_INFO = 1, 2, 3


class NetfilterHook(IntEnum):
    """A point in the IP stack at which base chains run."""

    PREROUTING = 0
    INPUT = 1
    FORWARD = 2
    OUTPUT = 3
    POSTROUTING = 4


class VerdictCode(IntEnum):
    """A verdict, as the kernel numbers it."""

    RETURN = -5
    GOTO = -4
    JUMP = -3
    BREAK = -2
    CONTINUE = -1
    DROP = 0
    ACCEPT = 1
    QUEUE = 3


class RuleVerdict(NamedTuple):
    """The verdict of a rule. `chain` is where a JUMP or a GOTO leads."""

    code: VerdictCode
    chain: str = ""


class RuleExpression(NamedTuple):
    """One step of a rule.

    `name` is the kernel's, such as "payload" or "cmp". iptables' extensions are "match" and "target".
    """

    name: str
    attributes: Attributes

    def number(self, kind: int) -> int:
        return int.from_bytes(self.attributes.get(kind, b""), "big")

    def text(self, kind: int) -> str:
        return text(self.attributes.get(kind))

    def value(self, kind: int) -> bytes:
        """The bytes in an attribute that nests them."""
        return attributes(self.attributes.get(kind, b"")).get(DATA_VALUE, b"")

    @property
    def extension(self) -> str | None:
        """The name of an iptables match or target, such as "conntrack" or "MARK"."""
        return self.text(EXTENSION_NAME) if self.name in ("match", "target") else None

    @property
    def verdict(self) -> RuleVerdict | None:
        return verdict_in(self.attributes[IMMEDIATE_DATA]) if self.name == "immediate" else None


Rule = tuple[RuleExpression, ...]


class KeyRange(NamedTuple):
    """An element of a set: the keys from `first` to `last`. In a verdict map, it has a `verdict`."""

    first: bytes
    last: bytes
    verdict: RuleVerdict | None = None


class RuleTable(Protocol):
    """A table of nftables or of legacy iptables.

    It reads only what it is asked for, and each part once, since kube-proxy can leave 100,000 chains.
    """

    family: str  # "ip", "ip6", "inet" or "netdev"
    name: str
    is_legacy: bool

    def rules(self, chain: str) -> list[Rule]: ...

    def elements(self, name: str) -> list[KeyRange] | None:
        """The elements of a set or a map, or None if it is too large to read."""


class BaseChain(NamedTuple):
    """A chain that is attached to a hook. `kind` is "filter", "nat" or "route"."""

    table: RuleTable
    name: str
    hook: NetfilterHook
    priority: int
    kind: str
    policy: VerdictCode

    def sees(self, version: int) -> bool:
        return self.table.family in ("inet", "netdev", "ip" if version == 4 else "ip6")


def verdict_in(data: bytes) -> RuleVerdict | None:
    if (packed := attributes(data).get(DATA_VERDICT)) is None:
        return None
    verdict = attributes(packed)
    code = int.from_bytes(verdict[VERDICT_CODE], "big", signed=True)
    # A queue's number is in the upper bits.
    return RuleVerdict(VerdictCode(code if code < 0 else code & 0xFF), text(verdict.get(VERDICT_CHAIN)))
