"""Rulesets as chains. No I/O.

Chains and sets are named after their content, so pods share the tiers that they have in common, and no text
of a user's gets into the table. A tier's chain returns whatever it decides, and a bit of the packet's
priority tells the ruleset's chain that the next tier is to go on.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple
from weakref import WeakValueDictionary

from dataplane.drops.rules import denial_name
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.policy.spec import TableSpec, digest, set_name
from dataplane.policy_state import Peers, PortRange, Rule, RuleAction, Ruleset, Tier
from dataplane.state import Protocol

_PASSED, _DENIED = 1 << 30, 1 << 31  # bits of a priority
_ALL_PORTS = (0, 65535)
_MOST_INLINE_RANGES = 3  # more go into a named set; anonymous ones make a large table slow to load


class View(NamedTuple):
    """Where the rules find the peer's address (`{ip}` stands for the family) and the server's port.

    A denied packet goes to the chain of its rule's `denial_name` and `suffix`. Without a suffix it returns,
    with the rule's `denial_token` for a priority: older kernels check a chain once for each way to it, in
    every transaction, and a node's table has very many ways to a denial.
    """

    peer: str
    port: str
    suffix: str = ""


# Conntrack's tuples say the same for the packets of both directions. The reply's is after translation.
CLIENT_AS_PEER = View("ct original {ip} saddr", "ct reply proto-src")
SERVER_AS_PEER = View("ct reply {ip} saddr", "ct reply proto-src")
# What someone has exempted from conntrack is judged packet by packet.
SENDER_AS_PEER = View("{ip} saddr", "th dport")
RECEIVER_AS_PEER = View("{ip} daddr", "th dport")


@dataclass(frozen=True, eq=False)
class Rendered:
    """`content` lacks the chains for what the `denying` rules deny.

    Others share its tiers for as long as someone holds it. It holds its `parts` for that alone.
    """

    entry: str
    content: TableSpec
    denying: frozenset[int]
    parts: tuple["Rendered", ...] = ()


_in_use: WeakValueDictionary[tuple[Tier, View, str], Rendered] = WeakValueDictionary()


def denial_token(rule_id: int) -> int:
    return rule_id & ~_PASSED | _DENIED


def render(ruleset: Ruleset, view: View) -> Rendered:
    """`ruleset` has a tier at least."""
    last = _shared_tier(ruleset[-1], view, "return")
    if len(ruleset) == 1:
        return last
    passing = f"meta priority set meta priority | {_PASSED} return"
    earlier = [_shared_tier(tier, view, passing) for tier in ruleset[:-1]]
    clear = f"meta priority set meta priority & {0xFFFFFFFF ^ _PASSED}"
    steps = ((f"{clear} jump {tier.entry}", f"meta priority & {_PASSED} == 0 return") for tier in earlier)
    content = TableSpec()
    entry = _add_chain(content, "tiers", [*chain(*steps), f"{clear} goto {last.entry}"])
    parts = (*earlier, last)
    for tier in parts:
        content.include(tier.content)
    return Rendered(entry, content, last.denying.union(*(tier.denying for tier in earlier)), parts)


def _shared_tier(tier: Tier, view: View, passing: str) -> Rendered:
    key = tier, view, passing
    return _in_use.get(key) or _in_use.setdefault(key, _render_tier(*key))


def _render_tier(tier: Tier, view: View, passing: str) -> Rendered:
    content = TableSpec()
    lines = [
        f"{guard}{ports}{peers}{_verdict(rule, view, passing)}"
        for rule in tier
        for ports in _port_matches(rule.ports, view, content)
        for guard, peers in _peer_matches(rule.peers, view, content)
    ]
    denying = frozenset(rule.id for rule in tier if rule.action is RuleAction.DENY)
    return Rendered(_add_chain(content, "tier", [*lines, passing]), content, denying)


def _add_chain(content: TableSpec, kind: str, rules: list[str]) -> str:
    name = f"{kind}_{digest(';'.join(rules))}"
    content.chains[name] = tuple(rules)
    return name


def _verdict(rule: Rule, view: View, passing: str) -> str:
    if rule.action is not RuleAction.DENY:
        return "return" if rule.action is RuleAction.ALLOW else passing
    if view.suffix:
        return f"goto {denial_name(rule.id)}{view.suffix}"
    return f"meta priority set {denial_token(rule.id)} return"


def _peer_matches(
    peers: tuple[Peers, ...] | None, view: View, content: TableSpec
) -> Iterator[tuple[str, str]]:
    """Each with the match on the family, which is the cheapest way out of a rule."""
    if peers is None:
        yield "", ""
    for group, but in peers or ():
        content.groups.update(filter(None, (group, but)))
        for family in FAMILIES:
            guard, peer = f"meta nfproto ipv{family.version} ", view.peer.format(ip=family.ip)
            exception = f"{peer} != @{set_name(but, family.version)} " if but else ""
            yield guard, f"{peer} @{set_name(group, family.version)} {exception}"


def _port_matches(ports: tuple[PortRange, ...] | None, view: View, content: TableSpec) -> Iterator[str]:
    if ports is None:
        yield ""
        return
    for protocol in Protocol:
        ranges = _merged((each.first, each.last) for each in ports if each.protocol == protocol)
        match = f"meta l4proto {protocol.value} "
        texts = [f"{first}-{last}" if first < last else f"{first}" for first, last in ranges]
        if ranges == [_ALL_PORTS]:
            yield match
        elif len(texts) <= _MOST_INLINE_RANGES:
            yield from (f"{match}{view.port} {text} " for text in texts)
        else:
            name = f"ports_{digest(listed := ', '.join(texts))}"
            content.objects["set", name] = f"typeof udp dport; flags interval; elements = {{ {listed} }};"
            yield f"{match}{view.port} @{name} "


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        elif first <= last:
            merged.append((first, last))
    return merged


INGRESS, EGRESS = SIDES = ("ingress", "egress")
AUDITED_LABELS = {INGRESS: 116, EGRESS: 117}  # on a connection whose denial has been counted
POLICY_DENIED, STRAY = "policy_denied", "no_flow"  # reasons of drops, and their counters
PORT_PROTOCOLS = "{ tcp, udp, sctp }"

SCREEN = "jump screen"
"""Accepts errors about known connections, and ends what the rules would misjudge."""


def screening(stray: str) -> TableSpec:
    rules = (
        "ct state related meta l4proto { icmp, icmpv6 } accept",
        f"meta l4proto {PORT_PROTOCOLS} return",
        # Conntrack looks behind IPv6's authentication header, and nftables does not. Such a packet would
        # miss every rule with ports, and then stand for its whole connection.
        f"ct protocol {PORT_PROTOCOLS} {stray}",
    )
    return TableSpec(chains={"screen": rules})


def once_under_audit(side: str) -> tuple[str, ...]:
    """How a denial's chain begins under audit."""
    return f"ct label {AUDITED_LABELS[side]} return", f"ct label set {AUDITED_LABELS[side]}"
