"""Renders policy rulesets as nftables chains. It does no I/O.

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
from dataplane.kernel.netfilter.syntax import FAMILIES, PORT_PROTOCOLS
from dataplane.policy.spec import TableSpec, digest, learned_sets, set_name
from dataplane.policy_state import Peers, PortRange, Rule, RuleAction, Ruleset, Tier
from dataplane.state import Protocol

INGRESS, EGRESS = SIDES = ("ingress", "egress")
AUDITED_LABELS = {INGRESS: 116, EGRESS: 117}  # on a connection whose denial has been counted
POLICY_DENIED, NO_FLOW = "policy_denied", "no_flow"  # reasons of drops, and their counters
ACCEPT_ERRORS = "ct state related meta l4proto { icmp, icmpv6 } accept"
PRECHECK = "jump screen"  # to the chain that `prechecks` makes

_PASSED, _DENIED = 1 << 30, 1 << 31  # bits of a priority
_ALL_PORTS = (0, 65535)
_MOST_INLINE_RANGES = 3  # more go into a named set; anonymous ones make a large table slow to load


class MatchFields(NamedTuple):
    """The nft expressions for the peer's address (`{ip}` stands for the family) and the server's port.

    A denied packet goes to the chain of its rule's `denial_name` and `suffix`. Without a suffix it returns,
    with its priority set to the rule's `denial_priority`: older kernels check a chain once for each way to
    it, in every transaction, and a node's table has very many ways to a denial.
    """

    peer: str
    port: str
    suffix: str = ""


# Conntrack's tuples say the same for the packets of both directions. The reply's is after translation.
CLIENT_AS_PEER = MatchFields("ct original {ip} saddr", "ct reply proto-src")
SERVER_AS_PEER = MatchFields("ct reply {ip} saddr", "ct reply proto-src")
# What someone has exempted from conntrack is judged packet by packet.
SENDER_AS_PEER = MatchFields("{ip} saddr", "th dport")
RECEIVER_AS_PEER = MatchFields("{ip} daddr", "th dport")


@dataclass(frozen=True, eq=False)
class RenderedChains:
    """The chains of a tier or a ruleset, which a packet enters at the chain `entry`.

    `spec` lacks the chains that denied packets go to; `denying` has the ids of the rules that need one. A
    rendered tier is shared for as long as someone refers to it, and `parts` exists only to do that.
    """

    entry: str
    spec: TableSpec
    denying: frozenset[int]
    parts: tuple["RenderedChains", ...] = ()


_in_use: WeakValueDictionary[tuple[Tier, MatchFields, str], RenderedChains] = WeakValueDictionary()


def denial_priority(rule_id: int) -> int:
    """Returns the packet priority that says which rule has denied a packet."""
    return rule_id & ~_PASSED | _DENIED


def render(ruleset: Ruleset, fields: MatchFields) -> RenderedChains:
    """Renders a ruleset, which must have at least one tier."""
    last = _shared_tier(ruleset[-1], fields, "return")
    if len(ruleset) == 1:
        return last
    passing = f"meta priority set meta priority | {_PASSED} return"
    earlier = [_shared_tier(tier, fields, passing) for tier in ruleset[:-1]]
    clear = f"meta priority set meta priority & {0xFFFFFFFF ^ _PASSED}"
    steps = ((f"{clear} jump {tier.entry}", f"meta priority & {_PASSED} == 0 return") for tier in earlier)
    spec = TableSpec()
    entry = _add_chain(spec, "tiers", [*chain(*steps), f"{clear} goto {last.entry}"])
    parts = (*earlier, last)
    for tier in parts:
        spec.include(tier.spec)
    return RenderedChains(entry, spec, last.denying.union(*(tier.denying for tier in earlier)), parts)


def _shared_tier(tier: Tier, fields: MatchFields, passing: str) -> RenderedChains:
    key = tier, fields, passing
    return _in_use.get(key) or _in_use.setdefault(key, _render_tier(*key))


def _render_tier(tier: Tier, fields: MatchFields, passing: str) -> RenderedChains:
    spec = TableSpec()
    lines = [
        f"{guard}{ports}{peers}{_verdict(rule, fields, passing)}"
        for rule in tier
        for ports in _port_matches(rule.ports, fields, spec)
        for guard, peers in chain(_peer_matches(rule.peers, fields, spec), _name_matches(rule, fields, spec))
    ]
    denying = frozenset(rule.id for rule in tier if rule.action is RuleAction.DENY)
    return RenderedChains(_add_chain(spec, "tier", [*lines, passing]), spec, denying)


def _add_chain(spec: TableSpec, kind: str, rules: list[str]) -> str:
    name = f"{kind}_{digest(';'.join(rules))}"
    spec.chains[name] = tuple(rules)
    return name


def _verdict(rule: Rule, fields: MatchFields, passing: str) -> str:
    if rule.action is not RuleAction.DENY:
        return "return" if rule.action is RuleAction.ALLOW else passing
    if fields.suffix:
        return f"goto {denial_name(rule.id)}{fields.suffix}"
    return f"meta priority set {denial_priority(rule.id)} return"


def _peer_matches(
    peers: tuple[Peers, ...] | None, fields: MatchFields, spec: TableSpec
) -> Iterator[tuple[str, str]]:
    """Yields a match on the family, which is the cheapest way out of a rule, with each match on peers."""
    if peers is None:
        yield "", ""
    for group, but in peers or ():
        spec.groups.update(filter(None, (group, but)))
        for family in FAMILIES:
            guard, peer = f"meta nfproto ipv{family.version} ", fields.peer.format(ip=family.ip)
            exception = f"{peer} != @{set_name(but, family.version)} " if but else ""
            yield guard, f"{peer} @{set_name(group, family.version)} {exception}"


def _name_matches(rule: Rule, fields: MatchFields, spec: TableSpec) -> Iterator[tuple[str, str]]:
    """As `_peer_matches`, for domain names. A connection is confirmed once its first packet has passed."""
    client = "ct original {ip} saddr" if fields.peer == SERVER_AS_PEER.peer else "{ip} saddr"
    for version, ip, address in FAMILIES if rule.domain_names else ():
        spec.name_lists.add(rule.domain_names)
        valid, known = learned_sets(rule.domain_names, version)
        spec.objects["set", valid] = f"type {address} . {address}; flags timeout;"
        spec.objects["set", known] = f"type {address} . {address};"
        guard, ends = f"meta nfproto ipv{version} ", f"{client} . {fields.peer}".format(ip=ip)
        yield guard, f"{ends} @{valid} "
        yield guard, f"ct status confirmed {ends} @{known} "


def _port_matches(ports: tuple[PortRange, ...] | None, fields: MatchFields, spec: TableSpec) -> Iterator[str]:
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
            yield from (f"{match}{fields.port} {text} " for text in texts)
        else:
            name = f"ports_{digest(listed := ', '.join(texts))}"
            spec.objects["set", name] = f"typeof udp dport; flags interval; elements = {{ {listed} }};"
            yield f"{match}{fields.port} @{name} "


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        elif first <= last:
            merged.append((first, last))
    return merged


def prechecks(invalid_verdict: str) -> TableSpec:
    """Returns the chain that accepts ICMP errors of known flows, and ends what the rules would misjudge."""
    rules = (
        ACCEPT_ERRORS,
        f"meta l4proto {PORT_PROTOCOLS} return",
        # Conntrack looks behind IPv6's authentication header, and nftables does not. Such a packet would
        # miss every rule with ports, and then stand for its whole connection.
        f"ct protocol {PORT_PROTOCOLS} {invalid_verdict}",
    )
    return TableSpec(chains={"screen": rules})


def once_under_audit(side: str) -> tuple[str, ...]:
    """Returns the first rules of a denial's chain under audit, which count a connection only once."""
    return f"ct label {AUDITED_LABELS[side]} return", f"ct label set {AUDITED_LABELS[side]}"
