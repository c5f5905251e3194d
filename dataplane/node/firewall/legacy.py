"""Reading legacy iptables from the kernel, which needs no iptables program. Layouts are ip_tables.h's."""

import ctypes
import os
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dataplane.kernel.nlmsg import pack_attribute
from dataplane.node.firewall.rules import (
    DATA_VALUE,
    DATA_VERDICT,
    VERDICT_CHAIN,
    VERDICT_CODE,
    BaseChain,
    KeyRange,
    NetfilterHook,
    Rule,
    RuleExpression,
    RuleVerdict,
    VerdictCode,
)

PRIORITIES = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}

_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("=32sI5I5I4xI")  # name; hooks; where each begins; where its policy is; size
_ENTRIES = struct.Struct("=32sI4x")  # name, size
_EXTENSION = struct.Struct("=H29sB")  # size, name, revision
_CHAIN_NAME_SIZE = 32
_NOT_IN, _NOT_OUT, _NOT_SOURCE, _NOT_DESTINATION, _NOT_FRAGMENT, _NOT_PROTOCOL = 1, 2, 8, 16, 32, 64
_META_IIFNAME, _META_OIFNAME, _META_L4PROTO, _NETWORK_HEADER, _REGISTER = 6, 7, 16, 1, 1
_STANDARD_VERDICTS = {
    -1: VerdictCode.DROP,
    -2: VerdictCode.ACCEPT,
    -4: VerdictCode.QUEUE,
    -5: VerdictCode.RETURN,
}

_libc = ctypes.CDLL(None, use_errno=True)


class LegacyFamily(NamedTuple):
    """What differs between iptables and ip6tables.

    `entry` unpacks to `_IptablesEntry`. `goto` and `fragments` are bits of its flags.
    """

    name: str
    program: str
    table_list: str
    domain: int
    level: int
    entry: struct.Struct
    source_offset: int
    goto: int
    fragments: int


IPV4 = LegacyFamily(
    *("ip", "iptables-legacy", "ip_tables_names", socket.AF_INET, socket.IPPROTO_IP),
    struct.Struct("=4s4s4s4s16s16s16s16sHBB4xHH20x"),
    source_offset=12,
    goto=2,
    fragments=1,
)
IPV6 = LegacyFamily(
    *("ip6", "ip6tables-legacy", "ip6_tables_names", socket.AF_INET6, socket.IPPROTO_IPV6),
    struct.Struct("=16s16s16s16s16s16s16s16sHxBB7xHH24x"),
    source_offset=8,
    goto=4,
    fragments=0,
)
FAMILIES = (IPV4, IPV6)


class _IptablesEntry(NamedTuple):
    source: bytes
    destination: bytes
    source_mask: bytes
    destination_mask: bytes
    link_in: bytes
    link_out: bytes
    link_in_mask: bytes
    link_out_mask: bytes
    protocol: int
    flags: int
    inverted: int
    target_offset: int
    size: int


class LegacyTable:
    """One table of legacy iptables. The kernel hands it over whole, and rules are decoded on demand."""

    is_legacy = True

    def __init__(self, family: LegacyFamily, name: str) -> None:
        self.family, self.name, self._family = family.name, name, family
        _, hooks, *offsets, size = _INFO.unpack(_getsockopt(family, _GET_INFO, name.encode(), _INFO.size))
        request = _ENTRIES.pack(name.encode(), size)
        self._entries = _getsockopt(family, _GET_ENTRIES, request, _ENTRIES.size + size)[_ENTRIES.size :]
        self._starts = {hook.name: offsets[hook] for hook in NetfilterHook if hooks >> hook & 1}
        self._policies = {
            hook: offsets[len(NetfilterHook) + hook] for hook in NetfilterHook if hooks >> hook & 1
        }
        self._rules: dict[str, list[Rule]] = {}

    def base_chains(self) -> Iterator[BaseChain]:
        kind = "nat" if self.name == "nat" else "filter"
        for hook, offset in self._policies.items():
            is_source_nat = kind == "nat" and hook in (NetfilterHook.INPUT, NetfilterHook.POSTROUTING)
            priority = 100 if is_source_nat else PRIORITIES[self.name]
            policy = self._verdict(offset, self._entry(offset)).code
            yield BaseChain(self, hook.name, hook, priority, kind, policy)

    def rules(self, chain: str) -> list[Rule]:
        """The rules of a base chain, or of a chain that a rule which was read leads to."""
        if chain not in self._rules:
            self._rules[chain] = [
                tuple(self._expressions(*each)) for each in self._chain(self._starts[chain])
            ]
        return self._rules[chain]

    def elements(self, name: str) -> list[KeyRange] | None:
        return None

    def chain_names(self) -> Iterator[str]:
        """The names of the user-defined chains."""
        offset = 0
        while (end := offset + (entry := self._entry(offset)).size) < len(self._entries):
            if self._is_head(offset, entry):
                yield self._name_before(end)
            offset = end

    def _entry(self, offset: int) -> _IptablesEntry:
        return _IptablesEntry(*self._family.entry.unpack_from(self._entries, offset))

    def _extension(self, offset: int) -> tuple[bytes, int, bytes]:
        """The name, revision and data of the match or target at `offset`."""
        size, name, revision = _EXTENSION.unpack_from(self._entries, offset)
        return name.partition(b"\0")[0], revision, self._entries[offset + _EXTENSION.size : offset + size]

    def _is_head(self, offset: int, entry: _IptablesEntry) -> bool:
        """Whether an entry is no rule, but names the user-defined chain that follows it or ends the table."""
        return self._extension(offset + entry.target_offset)[0] == b"ERROR"

    def _name_before(self, start: int) -> str:
        return os.fsdecode(self._entries[start - _CHAIN_NAME_SIZE : start].partition(b"\0")[0])

    def _chain(self, offset: int) -> list[tuple[int, _IptablesEntry]]:
        """A chain's entries without the last, which is a base chain's policy or another's RETURN."""
        entries = []
        while not self._is_head(offset, entry := self._entry(offset)):
            entries.append((offset, entry))
            if offset in self._policies.values():
                break
            offset += entry.size
        return entries[:-1]

    def _expressions(self, offset: int, entry: _IptablesEntry) -> Iterator[RuleExpression]:
        yield from _header_tests(self._family, entry)
        position, target = offset + self._family.entry.size, offset + entry.target_offset
        while position <= target:
            name, revision, info = self._extension(position)
            if name:
                yield _expression("match" if position < target else "target", name, revision, info)
            elif (verdict := self._verdict(offset, entry)).code is not VerdictCode.CONTINUE:
                yield _immediate(verdict)
            position += _EXTENSION.size + len(info)

    def _verdict(self, offset: int, entry: _IptablesEntry) -> RuleVerdict:
        (number,) = struct.unpack_from("=i", self._extension(offset + entry.target_offset)[2])
        if number < 0:
            return RuleVerdict(_STANDARD_VERDICTS[number])
        if number == offset + entry.size:  # a rule without a target
            return RuleVerdict(VerdictCode.CONTINUE)
        self._starts[chain := self._name_before(number)] = number
        return RuleVerdict(VerdictCode.GOTO if entry.flags & self._family.goto else VerdictCode.JUMP, chain)


def table_names(family: LegacyFamily) -> list[str]:
    """The tables that exist. Asking the kernel for any other would create it."""
    with suppress(FileNotFoundError):
        return Path("/proc/thread-self/net", family.table_list).read_text().split()
    return []


def base_chains(tables: Collection[str] = tuple(PRIORITIES)) -> list[BaseChain]:
    """The base chains of the named tables only, since kube-proxy's nat table can take 100 MB."""
    return [
        chain
        for family in FAMILIES
        for name in table_names(family)
        if name in tables
        for chain in LegacyTable(family, name).base_chains()
    ]


def _getsockopt(family: LegacyFamily, option: int, request: bytes, size: int) -> bytes:
    """Call libc's getsockopt, since Python's cannot send a request."""
    buffer, length = ctypes.create_string_buffer(request, size), ctypes.c_uint(size)
    with socket.socket(family.domain, socket.SOCK_DGRAM) as any_socket:
        if _libc.getsockopt(any_socket.fileno(), family.level, option, buffer, ctypes.byref(length)):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return buffer.raw


def _header_tests(family: LegacyFamily, entry: _IptablesEntry) -> Iterator[RuleExpression]:
    """An entry's tests of links, protocol, addresses and fragments, as nftables expressions."""

    def meta(key: int) -> RuleExpression:
        return _expression("meta", _REGISTER, key)

    def header(offset: int, size: int) -> RuleExpression:
        return _expression("payload", _REGISTER, _NETWORK_HEADER, offset, size)

    at, size = family.source_offset, len(entry.source)
    fragment_offset = b"\x1f\xff" if entry.flags & family.fragments else b""
    for load, value, mask, is_inverted in (
        (meta(_META_IIFNAME), entry.link_in, entry.link_in_mask, entry.inverted & _NOT_IN),
        (meta(_META_OIFNAME), entry.link_out, entry.link_out_mask, entry.inverted & _NOT_OUT),
        (
            meta(_META_L4PROTO),
            bytes([entry.protocol]),
            b"\xff" * bool(entry.protocol),
            entry.inverted & _NOT_PROTOCOL,
        ),
        (header(at, size), entry.source, entry.source_mask, entry.inverted & _NOT_SOURCE),
        (
            header(at + size, size),
            entry.destination,
            entry.destination_mask,
            entry.inverted & _NOT_DESTINATION,
        ),
        (header(6, 2), bytes(2), fragment_offset, not entry.inverted & _NOT_FRAGMENT),
    ):
        if any(mask):
            yield load
            yield _expression(
                "bitwise", _REGISTER, _REGISTER, len(mask), _nested(mask), _nested(bytes(len(mask)))
            )
            masked = bytes(byte & bits for byte, bits in zip(value, mask, strict=True))
            yield _expression("cmp", _REGISTER, int(bool(is_inverted)), _nested(masked))


def _immediate(verdict: RuleVerdict) -> RuleExpression:
    code = pack_attribute(VERDICT_CODE, verdict.code.to_bytes(4, "big", signed=True))
    chain = pack_attribute(VERDICT_CHAIN, os.fsencode(verdict.chain))
    return _expression("immediate", 0, pack_attribute(DATA_VERDICT, code + chain))


def _expression(name: str, *values: int | bytes) -> RuleExpression:
    """Build an expression whose attributes are `values`, in the order of their numbers."""
    packed = (value.to_bytes(4, "big") if isinstance(value, int) else value for value in values)
    return RuleExpression(name, dict(enumerate(packed, 1)))


def _nested(value: bytes) -> bytes:
    return pack_attribute(DATA_VALUE, value)
