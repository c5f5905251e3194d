"""Rulesets as chains. No I/O.

A tier's chain returns to allow, and goes to the next tier's to pass. Chains and sets are named after their
content, so pods with the same rules share them, and no text of a user's gets into the table.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dataplane.nftables.policy.content import Content, digest, set_name
from dataplane.nftables.ruleset import FAMILIES
from dataplane.policy.rules import Action, Peers, Ports, Rule, Ruleset
from dataplane.state import Protocol

_ALL_PORTS = (0, 65535)
_MOST_INLINE_RANGES = 3  # more go into a named set; anonymous ones make a large table slow to load


class View(NamedTuple):
    """Where the rules find the peer's address (`{ip}` stands for the family) and the server's port."""

    peer: str
    port: str
    suffix: str = ""  # of the chain that a denied packet goes to


# Conntrack's tuples say the same for the packets of both directions. The reply's is after translation.
CLIENT_AS_PEER = View("ct original {ip} saddr", "ct reply proto-src")
SERVER_AS_PEER = View("ct reply {ip} saddr", "ct reply proto-src")
# What someone has exempted from conntrack is judged packet by packet.
SENDER_AS_PEER = View("{ip} saddr", "th dport")
RECEIVER_AS_PEER = View("{ip} daddr", "th dport")


class Rendered(NamedTuple):
    """`content` lacks the chains that `denying` rules go to."""

    entry: str
    content: Content
    denying: frozenset[int]


def denial_name(rule_id: int) -> str:
    """Of the chain that a denied packet goes to, and of its counter."""
    return f"denied_{rule_id}"


def rule_id_in(name: str) -> int:
    """0 unless it is a `denial_name`."""
    word, _, number = name.partition("_")
    return int(number) if word == "denied" and number.isdecimal() else 0


def render(ruleset: Ruleset, view: View) -> Rendered:
    """`ruleset` has a tier at least."""
    content, name, onward = Content(), "", "return"
    for tier in reversed(ruleset):
        lines = [
            f"{guard}{ports}{peers}{_verdict(rule, view, onward)}"
            for rule in tier
            for ports in _port_matches(rule.ports, view, content)
            for guard, peers in _peer_matches(rule.peers, view, content)
        ]
        name = "tier_" + digest("\n".join([*lines, onward]))
        content.chains[name] = (*lines, onward)
        onward = f"goto {name}"
    denying = frozenset(rule.id for tier in ruleset for rule in tier if rule.action is Action.DENY)
    return Rendered(name, content, denying)


def _verdict(rule: Rule, view: View, onward: str) -> str:
    if rule.action is Action.DENY:
        return f"goto {denial_name(rule.id)}{view.suffix}"
    return "return" if rule.action is Action.ALLOW else onward


def _peer_matches(peers: tuple[Peers, ...] | None, view: View, content: Content) -> Iterator[tuple[str, str]]:
    """Each with the match on the family, which is the cheapest way out of a rule."""
    if peers is None:
        yield "", ""
    for group, but in peers or ():
        content.groups.update(filter(None, (group, but)))
        for family in FAMILIES:
            guard, peer = f"meta nfproto ipv{family.version} ", view.peer.format(ip=family.ip)
            exception = f"{peer} != @{set_name(but, family.version)} " if but else ""
            yield guard, f"{peer} @{set_name(group, family.version)} {exception}"


def _port_matches(ports: tuple[Ports, ...] | None, view: View, content: Content) -> Iterator[str]:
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
            content.objects["set", name] = f"type inet_service; flags interval; elements = {{ {listed} }};"
            yield f"{match}{view.port} @{name} "


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        elif first <= last:
            merged.append((first, last))
    return merged
