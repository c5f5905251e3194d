"""The policy table inside a pod, for interfaces that never cross the node's namespace. No I/O.

Every packet is judged, as it is on the wire. Denied connections are noted in sets, since a socket for nflog
would keep the pod's namespace alive.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.drops.rules import DROP_MEMORY_SECONDS, RATE_LIMITED, denial_name
from dataplane.kernel.netfilter.sets import PLAIN_LINK_NAME
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.limits import Limits
from dataplane.policy import chains
from dataplane.policy.chains import (
    EGRESS,
    INGRESS,
    POLICY_DENIED,
    PORT_PROTOCOLS,
    SCREEN,
    STRAY,
    Rendered,
    View,
    once_under_audit,
    screening,
)
from dataplane.policy.spec import TableSpec
from dataplane.policy_state import Ruleset, Subject

_PACKET_TOO_BIG, _MULTICAST_LISTENERS, _NEIGHBOUR_DISCOVERY = 2, (130, 131, 132, 143), range(133, 138)
_ANSWERS = {"icmp": {8: 0, 13: 14, 15: 16, 17: 18}, "icmpv6": {128: 129, 139: 140}}

_TRACKED = {
    INGRESS: View("ct original {ip} saddr", "ct original proto-dst", f"_{INGRESS}"),
    EGRESS: chains.SERVER_AS_PEER._replace(suffix=f"_{EGRESS}"),
}
_UNTRACKED = {
    INGRESS: chains.SENDER_AS_PEER._replace(suffix=f"_untracked_{INGRESS}"),
    EGRESS: chains.RECEIVER_AS_PEER._replace(suffix=f"_untracked_{EGRESS}"),
}
# The hook, the link that it knows, and the sides that judge a client's and a server's packets there.
_PATHS = (("prerouting", "iif", INGRESS, EGRESS), ("postrouting", "oif", EGRESS, INGRESS))


class AlwaysAllowed(NamedTuple):
    icmp_types: Set[int]
    icmpv6_types: Set[int]


@dataclass
class _PodContent(TableSpec):
    """It holds what it was made of, so that the next pod with the same tiers need not render them."""

    rulesets: list[Rendered] = field(default_factory=list)


def is_writable(interface: str) -> bool:
    return bool(PLAIN_LINK_NAME.fullmatch(interface))


def notes_name(side: str, version: int, rule_id: int) -> str:
    """Of a set whose keys are client, server, protocol and both ports."""
    return f"{side}{version}_{denial_name(rule_id)}"


def of_interfaces(
    subjects: Mapping[str | int, Subject], exemptions: AlwaysAllowed, audit: bool, limits: Limits
) -> TableSpec:
    """An interface goes by its name if that `is_writable`, and else by its index."""
    stray = "accept" if audit else f"counter name {STRAY} drop"
    content = _PodContent()
    content.include(screening(stray))
    content.objects |= {("counter", name): "" for name in (POLICY_DENIED, RATE_LIMITED, STRAY)}
    content.chains["exempt"] = _exempting_rules(exemptions)
    for hook, link, asking, answering in _PATHS:
        dispatch = []
        for number, (interface, subject) in enumerate(subjects.items()):
            match = f"{link} {interface}" if isinstance(interface, int) else f'{link}name "{interface}"'
            dispatch.append(f"{match} goto {hook}_{number}")
            cases = (
                ("ct direction original", asking, _TRACKED),
                ("ct direction reply", answering, _TRACKED),
                ("ct state invalid,untracked", asking, _UNTRACKED),
            )
            judgements = [
                f"{case} goto {_add_ruleset(content, ruleset, side, views[side], audit, limits)}"
                for case, side, views in cases
                if (ruleset := getattr(subject, side))
            ]
            content.chains[f"{hook}_{number}"] = ("jump exempt", SCREEN, *judgements)
        content.hooks[f"at_{hook}"] = f"type filter hook {hook} priority filter;"
        content.chains[f"at_{hook}"] = tuple(dispatch)
    return content


def _exempting_rules(exemptions: AlwaysAllowed) -> tuple[str, ...]:
    needed = {_PACKET_TOO_BIG, *_MULTICAST_LISTENERS, *_NEIGHBOUR_DISCOVERY}
    rules = ["icmp type destination-unreachable icmp code frag-needed accept"]
    for protocol, types in (("icmp", exemptions.icmp_types), ("icmpv6", needed | exemptions.icmpv6_types)):
        if types:
            rules.append(f"{protocol} type {{ {', '.join(map(str, sorted(types)))} }} accept")
        rules += [
            f"ct direction reply {protocol} type {answer} accept"
            for question, answer in _ANSWERS[protocol].items()
            if question in types
        ]
    return tuple(rules)


def _add_ruleset(
    content: _PodContent, ruleset: Ruleset, side: str, view: View, audit: bool, limits: Limits
) -> str:
    rendered = chains.render(ruleset, view)
    content.rulesets.append(rendered)
    content.include(rendered.content)
    for rule_id in rendered.denying:
        content.objects["counter", denial_name(rule_id)] = ""
        content.chains[denial_name(rule_id) + view.suffix] = _denial(rule_id, side, view, audit)
        for version, _, address in FAMILIES:
            content.objects["set", notes_name(side, version, rule_id)] = (
                f"type {address} . {address} . inet_proto . inet_service . inet_service; "
                f"flags dynamic, timeout; timeout {DROP_MEMORY_SECONDS}s; "
                f"size {limits.secondary_denial_records};"
            )
    return rendered.entry


def _denial(rule_id: int, side: str, view: View, audit: bool) -> tuple[str, ...]:
    if view == _TRACKED[side]:
        source, ports = "ct original ", "ct original proto-src . ct original proto-dst"
    else:
        source, ports = "", "th sport . th dport"
    cases = [(f"meta l4proto {protocol}", ports) for protocol in ("tcp", "udp", "sctp")]
    notes = [
        (
            f"meta nfproto ipv{version} {match}",
            f"{source}{ip} saddr . {source}{ip} daddr . meta l4proto . {rest}",
            notes_name(side, version, rule_id),
        )
        for version, ip, _ in FAMILIES
        for match, rest in (*cases, (f"meta l4proto != {PORT_PROTOCOLS}", "0 . 0"))
    ]
    ending = "accept" if audit else "drop"
    return (
        # A late packet of an allowed connection looks like this too, so it is no denial.
        f"ct state invalid {'' if audit else f'counter name {STRAY} '}{ending}",
        *(once_under_audit(side) if audit else ()),
        # Connections that are older than the table have no room for a label.
        *(f"{match} {key} @{name} accept" for match, key, name in notes if audit and ports in key),
        f"counter name {denial_name(rule_id)}{'' if audit else f' counter name {POLICY_DENIED}'}",
        *(f"{match} add @{name} {{ {key} counter }} {ending}" for match, key, name in notes),
        f"counter name {RATE_LIMITED} {ending}",
    )
