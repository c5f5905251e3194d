"""Renders the node's policy table. It does no I/O.

Subjects are known by their links. A packet is judged after the destination is translated and before the
source is, and its connection then gets the label of the rules' generation, which lets the next ones through.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import product

from dataplane.addresses import Network
from dataplane.drops.rules import DIALLED, LOG, LOGGED_SET, RATE_LIMITED, REPLY, denial_name, log_filter_rules
from dataplane.kernel.netfilter.sets import disjoint, quoted_link
from dataplane.kernel.netfilter.syntax import FAMILIES, PROTOCOLS
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.limits import Limits
from dataplane.policy import chains
from dataplane.policy.chains import (
    EGRESS,
    INGRESS,
    NO_FLOW,
    POLICY_DENIED,
    PRECHECK,
    SIDES,
    RenderedChains,
    denial_priority,
    once_under_audit,
    prechecks,
)
from dataplane.policy.names.tap import COPY_DENIED, COPY_REPLIES
from dataplane.policy.spec import Hook, TableSpec
from dataplane.policy_state import Subject

LINKS, _ENFORCED_LINKS = "links", "enforced_links"

_PRIORITY = -5  # after the other table's checks, and ahead of whoever takes the default
_AUDITED = "audited_"  # begins the names of the maps of rules under audit
_MAPS = {
    EGRESS: {"egress": chains.SERVER_AS_PEER, "untracked_egress": chains.RECEIVER_AS_PEER},
    INGRESS: {"ingress": chains.CLIENT_AS_PEER, "untracked_ingress": chains.SENDER_AS_PEER},
}

_PRECHECKS = (PRECHECK, "ct state invalid goto stray")
_UNLOGGED = 1  # the priority with which the log filter returns a packet that is not to be logged
_DENY = "meta priority vmap @denials"


def _verdict_chains(has_audits: bool) -> dict[str, tuple[str, ...]]:
    def judged(*lookups: str) -> Iterator[str]:
        """Each lookup's enforced rules, and then, for what those allow, its rules under audit."""
        for lookup, prefix in product(lookups, ("", _AUDITED) if has_audits else ("",)):
            yield from (lookup.replace("@", f"@{prefix}"), _DENY)

    return {
        "judge_forwarded": (
            "ct state new meta l4proto != ah goto judge_request",  # the usual case, which needs no prechecks
            *_PRECHECKS,
            "ct direction original goto judge_request",
            "ct direction reply goto judge_reply",
            *judged("iifname vmap @untracked_egress", "oifname vmap @untracked_ingress"),
        ),
        "judge_request": (*judged("iifname vmap @egress", "oifname vmap @ingress"), "goto request_allowed"),
        "judge_reply": (*judged("oifname vmap @egress", "iifname vmap @ingress"), "goto reply_allowed"),
        "judge_to_node": (
            "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
            *_PRECHECKS,
            *judged(
                "ct direction original iifname vmap @egress",
                "ct state untracked iifname vmap @untracked_egress",
            ),
            "goto request_allowed",
        ),
        "judge_node_reply": (*_PRECHECKS, *judged("oifname vmap @egress"), "goto allowed"),
    }


class NodeRules:
    """Renders the subjects' rules.

    It keeps each subject's chains, so that a change renders only what is new.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._rendered: dict[str, tuple[Subject, dict[str, RenderedChains]]] = {}

    def of_subjects(self, subjects: Mapping[str, Subject], audit: bool) -> TableSpec:
        """Returns the whole table except for the part that `of_generation` gives."""
        self._rendered = {link: (subject, self._render(link, subject)) for link, subject in subjects.items()}
        spec, denying = TableSpec(), dict[int, str]()
        spec.include(_fixed_part(audit or any(each.has_audits for each in subjects.values()), self._limits))
        for link, (subject, by_map) in self._rendered.items():
            spec.elements[LINKS][key := quoted_link(link)] = ""
            if not audit and (subject.ingress or subject.egress):
                spec.elements[_ENFORCED_LINKS][key] = ""
            for name, rendered in by_map.items():
                spec.elements[name][key] = f"jump {rendered.entry}"
                spec.include(rendered.spec)
                denying |= dict.fromkeys(rendered.denying, name)
        for rule_id, in_map in sorted(denying.items()):
            spec.objects["counter", name := denial_name(rule_id)] = ""
            is_audited, side = audit or in_map.startswith(_AUDITED), in_map.rpartition("_")[2]
            spec.chains[name] = (
                _audit(rule_id, side)
                if is_audited
                else _denial(rule_id, copies=side == EGRESS and bool(spec.name_lists))
            )
            spec.elements["denials"][str(denial_priority(rule_id))] = f"jump {name}"
        return spec

    def _render(self, link: str, subject: Subject) -> dict[str, RenderedChains]:
        if (known := self._rendered.get(link)) and known[0] == subject:
            return known[1]
        return {
            prefix + name: chains.render(rules, fields)
            for prefix, side in product(("", _AUDITED), SIDES)
            if (rules := getattr(subject, prefix + side))
            for name, fields in _MAPS[side].items()
        }


def of_generation(label: int | None, pod_cidrs: Collection[Network], learns: bool) -> TableSpec:
    """Returns the base chains, which accept connections with `label`, and the chains that set it.

    Without a label, every packet is judged. If any pod `learns`, the table must have the tap's chains.
    """
    known = () if label is None else (f"ct label {label} accept",)
    paths = {
        "forward": ("goto judge_forwarded",),
        "input": ("ct direction reply accept", f"iifname @{LINKS} goto judge_to_node"),
        "output": (f"ct direction reply oifname @{LINKS} goto judge_node_reply",),
    }
    copying = {hook: (COPY_REPLIES,) for hook in ("forward", "output") if learns}
    spec = TableSpec()
    for hook, rules in paths.items():
        spec.add_base_chain(f"at_{hook}", Hook(hook, _PRIORITY), (*copying.get(hook, ()), *known, *rules))
    spec.chains["allowed"] = () if label is None else (f"ct label set {label}",)
    # A local end's rules are found by its link. A misrouted packet has missed them, as when the
    # address is free or a route or the translation is missing, so it must not speak for its connection.
    server, client = "ct reply {} saddr", "ct original {} saddr"
    for name, ends in (
        ("request_allowed", {"oifname": server}),
        ("reply_allowed", {"iifname": server, "oifname": client}),
    ):
        misrouted = (
            f'{link} != "{POD_LINK_PREFIX}*" {end.format(ip)} {cidr} accept'
            for link, end in ends.items()
            for version, ip, _ in FAMILIES
            for cidr in disjoint(pod_cidrs, version)
        )
        spec.chains[name] = (*misrouted, *spec.chains["allowed"])
    return spec


def _denial(rule_id: int, *, copies: bool) -> tuple[str, ...]:
    return (
        "meta priority set 0",
        *([COPY_DENIED] if copies else []),
        f"counter name {denial_name(rule_id)} counter name {POLICY_DENIED} jump sift",
        *_logging(f"dropped {POLICY_DENIED} {rule_id}", "drop"),
    )


def _audit(rule_id: int, side: str) -> tuple[str, ...]:
    """Returns the rules that record a denial under audit.

    They always return, so that the other end's rules get their turn.
    """
    return (
        "meta priority set 0",
        *once_under_audit(side),
        f"counter name {denial_name(rule_id)} jump sift_{side}",
        f"meta priority {_UNLOGGED} meta priority set 0 return",
        *_logging(f"audited {POLICY_DENIED} {rule_id}", "return"),
    )


def _logging(prefix: str, ending: str) -> tuple[str, ...]:
    return (
        "ct status dnat jump log_dialled",
        f'ct direction reply log prefix "{prefix} {REPLY}" {LOG} {ending}',
        f'log prefix "{prefix}" {LOG} {ending}',
    )


@cache
def _fixed_part(has_audits: bool, limits: Limits) -> TableSpec:
    """Returns the sets, counters and chains that do not depend on any policy."""
    spec, prefixes = prechecks("goto stray"), ("", _AUDITED) if has_audits else ("",)
    maps = [prefix + name for prefix in prefixes for names in _MAPS.values() for name in names]
    spec.objects |= {
        ("set", LINKS): "typeof iifname;",
        ("set", _ENFORCED_LINKS): "typeof iifname;",
        ("map", "denials"): "typeof meta priority : verdict;",
        ("set", "logged"): LOGGED_SET,
        **{("map", name): "typeof iifname : verdict;" for name in maps},
        **{("counter", name): "" for name in (POLICY_DENIED, RATE_LIMITED, NO_FLOW)},
    }
    spec.chains |= {
        **_verdict_chains(has_audits),
        "log_dialled": _dialled_rules(),
        "stray": (
            f"iifname != @{_ENFORCED_LINKS} oifname != @{_ENFORCED_LINKS} accept",
            f"counter name {NO_FLOW} jump sift",
            f'log prefix "dropped {NO_FLOW}" {LOG} drop',
        ),
        "sift": log_filter_rules("drop", limits, by_connection=True),
    }
    for variant, side in enumerate(SIDES if has_audits else (), 1):
        ending = f"meta priority set {_UNLOGGED} return"
        spec.chains[f"sift_{side}"] = log_filter_rules(ending, limits, by_connection=True, variant=variant)
    return spec


def _dialled_rules() -> tuple[str, ...]:
    """Returns the rules that log a translated packet with its original destination.

    Not every kernel logs a packet's connection, so they rewrite the packet, log it, and rewrite it back.
    """
    ends = {"original": ("daddr", "@th,16,16", ""), "reply": ("saddr", "@th,0,16", f" {REPLY}")}
    return tuple(
        f"ct direction {direction} meta l4proto {protocol} "
        f"{ip} {address} set ct original {ip} daddr {port} set ct original proto-dst "
        f'log prefix "{DIALLED}{suffix}" {LOG} '
        f"{ip} {address} set ct reply {ip} saddr {port} set ct reply proto-src"
        for direction, (address, port, suffix) in ends.items()
        for _, ip, _ in FAMILIES
        for protocol in PROTOCOLS
    )
