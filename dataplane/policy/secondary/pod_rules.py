"""Renders the policy table inside a pod, for interfaces that never cross the node's namespace.

Every packet is judged, as it is on the wire. Denied connections are noted in sets, since a socket for nflog
would keep the pod's namespace alive.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.drops.rules import DROP_MEMORY_SECONDS, RATE_LIMITED, denial_name
from dataplane.kernel.netfilter.sets import PLAIN_LINK_NAME
from dataplane.kernel.netfilter.syntax import FAMILIES, PORT_PROTOCOLS, PROTOCOLS
from dataplane.limits import Limits
from dataplane.policy import chains
from dataplane.policy.chains import (
    ACCEPT_ERRORS,
    EGRESS,
    INGRESS,
    NO_FLOW,
    POLICY_DENIED,
    PRECHECK,
    MatchFields,
    RenderedChains,
    once_under_audit,
    prechecks,
)
from dataplane.policy.spec import Hook, TableSpec
from dataplane.policy_state import Ruleset, Subject

_PACKET_TOO_BIG, _MULTICAST_LISTENERS, _NEIGHBOUR_DISCOVERY = 2, (130, 131, 132, 143), range(133, 138)
_ICMP_REPLIES = {"icmp": {8: 0, 13: 14, 15: 16, 17: 18}, "icmpv6": {128: 129, 139: 140}}

_TRACKED = {
    INGRESS: MatchFields("ct original {ip} saddr", "ct original proto-dst", f"_{INGRESS}"),
    EGRESS: chains.SERVER_AS_PEER._replace(suffix=f"_{EGRESS}"),
}
_UNTRACKED = {
    INGRESS: chains.SENDER_AS_PEER._replace(suffix=f"_untracked_{INGRESS}"),
    EGRESS: chains.RECEIVER_AS_PEER._replace(suffix=f"_untracked_{EGRESS}"),
}
# The hook, the link that it knows, and the sides that judge a client's and a server's packets there.
_PATHS = (("prerouting", "iif", INGRESS, EGRESS), ("postrouting", "oif", EGRESS, INGRESS))


class AlwaysAllowed(NamedTuple):
    """The ICMP types that pass whatever the policies say."""

    icmp_types: Set[int]
    icmpv6_types: Set[int]


@dataclass
class _PodTableSpec(TableSpec):
    """A spec that keeps its rendered rulesets alive, so that the next pod with the same tiers reuses them."""

    rulesets: list[RenderedChains] = field(default_factory=list)


def is_writable(interface: str) -> bool:
    """Says whether an interface's name can be written in nft's language."""
    return bool(PLAIN_LINK_NAME.fullmatch(interface))


def denial_set_name(side: str, version: int, rule_id: int) -> str:
    """Names the set of a rule's denied connections. Its keys are client, server, protocol and both ports."""
    return f"{side}{version}_{denial_name(rule_id)}"


def of_interfaces(
    subjects: Mapping[str | int, Subject], always_allowed: AlwaysAllowed, audit: bool, limits: Limits
) -> TableSpec:
    """Returns a pod's whole table. An interface goes by its name if that `is_writable`, or else by index."""
    invalid_verdict = "accept" if audit else f"counter name {NO_FLOW} drop"
    spec = _PodTableSpec()
    spec.include(prechecks(invalid_verdict))
    spec.objects |= {("counter", name): "" for name in (POLICY_DENIED, RATE_LIMITED, NO_FLOW)}
    spec.chains["exempt"] = _exempting_rules(always_allowed)
    for hook, link, client_side, server_side in _PATHS:
        dispatch = []
        for number, (interface, subject) in enumerate(subjects.items()):
            match = f"{link} {interface}" if isinstance(interface, int) else f'{link}name "{interface}"'
            dispatch.append(f"{match} goto {hook}_{number}")
            cases = (
                ("ct direction original", client_side, _TRACKED),
                ("ct direction reply", server_side, _TRACKED),
                ("ct state invalid,untracked", client_side, _UNTRACKED),
            )
            judgements = [
                f"{case} jump {_add_ruleset(spec, ruleset, side, fields_by_side[side], is_audited, limits)}"
                for prefix, is_audited in (("", audit), ("audited_", True))
                for case, side, fields_by_side in cases
                if (ruleset := getattr(subject, prefix + side))
            ]
            screening = (PRECHECK,) if subject.ingress or subject.egress else (ACCEPT_ERRORS,)
            spec.chains[f"{hook}_{number}"] = ("jump exempt", *screening, *judgements)
        spec.add_base_chain(f"at_{hook}", Hook(hook, 0), tuple(dispatch))
    return spec


def _exempting_rules(always_allowed: AlwaysAllowed) -> tuple[str, ...]:
    needed = {_PACKET_TOO_BIG, *_MULTICAST_LISTENERS, *_NEIGHBOUR_DISCOVERY}
    rules = ["icmp type destination-unreachable icmp code frag-needed accept"]
    for protocol, types in (
        ("icmp", always_allowed.icmp_types),
        ("icmpv6", needed | always_allowed.icmpv6_types),
    ):
        if types:
            rules.append(f"{protocol} type {{ {', '.join(map(str, sorted(types)))} }} accept")
        rules += [
            f"ct direction reply {protocol} type {answer} accept"
            for question, answer in _ICMP_REPLIES[protocol].items()
            if question in types
        ]
    return tuple(rules)


def _add_ruleset(
    spec: _PodTableSpec, ruleset: Ruleset, side: str, fields: MatchFields, audit: bool, limits: Limits
) -> str:
    rendered = chains.render(ruleset, fields)
    spec.rulesets.append(rendered)
    spec.include(rendered.spec)
    for rule_id in rendered.denying:
        spec.objects["counter", denial_name(rule_id)] = ""
        spec.chains[denial_name(rule_id) + fields.suffix] = _denial(rule_id, side, fields, audit)
        for version, _, address in FAMILIES:
            spec.objects["set", denial_set_name(side, version, rule_id)] = (
                f"type {address} . {address} . inet_proto . inet_service . inet_service; "
                f"flags dynamic, timeout; timeout {DROP_MEMORY_SECONDS}s; "
                f"size {limits.secondary_denial_records};"
            )
    return rendered.entry


def _denial(rule_id: int, side: str, fields: MatchFields, audit: bool) -> tuple[str, ...]:
    if fields == _TRACKED[side]:
        source, ports = "ct original ", "ct original proto-src . ct original proto-dst"
    else:
        source, ports = "", "th sport . th dport"
    cases = [(f"meta l4proto {protocol}", ports) for protocol in PROTOCOLS]
    set_entries = [
        (
            f"meta nfproto ipv{version} {match}",
            f"{source}{ip} saddr . {source}{ip} daddr . meta l4proto . {rest}",
            denial_set_name(side, version, rule_id),
        )
        for version, ip, _ in FAMILIES
        for match, rest in (*cases, (f"meta l4proto != {PORT_PROTOCOLS}", "0 . 0"))
    ]
    ending = "accept" if audit else "drop"
    return (
        # A late packet of an allowed connection looks like this too, so it is no denial.
        f"ct state invalid {'' if audit else f'counter name {NO_FLOW} '}{ending}",
        *(once_under_audit(side) if audit else ()),
        # Connections that are older than the table have no room for a label.
        *(f"{match} {key} @{name} accept" for match, key, name in set_entries if audit and ports in key),
        f"counter name {denial_name(rule_id)}{'' if audit else f' counter name {POLICY_DENIED}'}",
        *(f"{match} add @{name} {{ {key} counter }} {ending}" for match, key, name in set_entries),
        f"counter name {RATE_LIMITED} {ending}",
    )
