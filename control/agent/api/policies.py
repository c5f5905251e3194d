"""The answer to `dpctl policies`."""

from collections.abc import Iterator, Mapping
from typing import Any

from control.agent.view import AgentView
from control.model.policy.compiler import InterfaceRules
from control.model.policy.policies import TierName
from dataplane.cni.ipam import Attachment
from dataplane.policy.secondary import enforcer
from dataplane.policy_state import Peers, PortRange, Rule, Tier

Record = dict[str, Any]


def policies(view: AgentView) -> list[Record]:
    """The rules of each local pod's interfaces. `programmed` says whether the kernel agrees."""
    view.policy.require_synced()
    held = view.require_backend().read_policy_links()
    records = [
        {
            "namespace": pod.pod_namespace or None,
            "name": pod.pod_name or None,
            "interface": interface,
            "networks": sorted(rules.networks or ()),
            "programmed": programmed,
            "ingress": _rules(rules.ingress.tiers),
            "egress": _rules(rules.egress.tiers),
            "auditedIngress": _rules(rules.ingress.audited_tiers),
            "auditedEgress": _rules(rules.egress.audited_tiers),
        }
        for pod in view.attachments()
        for interface, rules, programmed in _interfaces_of(view, pod, held)
    ]
    return sorted(records, key=lambda each: (each["namespace"] or "", each["name"] or "", each["interface"]))


def _interfaces_of(
    view: AgentView, pod: Attachment, held: set[str]
) -> Iterator[tuple[str, InterfaceRules, bool]]:
    own, by_interface = view.policy.rules_of(pod.link.name)
    yield pod.interface, own, (pod.link.name in held) == own.has_rules
    if by_interface:
        has_table = any(enforcer.leftovers([pod.veth.netns]))
        is_programmed = has_table == any(rules.has_rules for rules in by_interface.values())
        yield from ((interface, rules, is_programmed) for interface, rules in by_interface.items())


def _rules(tiers: Mapping[TierName, Tier]) -> list[Record]:
    return [{"tier": tier_name.value, **_rule(rule)} for tier_name, tier in tiers.items() for rule in tier]


def _rule(rule: Rule) -> Record:
    return {
        "policy": rule.policy,
        "rule": rule.name,
        "action": rule.action.value,
        "peers": None if rule.peers is None else [*map(_peers, rule.peers), *rule.domain_names],
        **({"domainNames": list(rule.domain_names)} if rule.domain_names else {}),
        "ports": None if rule.ports is None else list(map(_ports, rule.ports)),
    }


def _peers(peers: Peers) -> str:
    return f"{peers.group.name} except {peers.but.name}" if peers.but else peers.group.name


def _ports(ports: PortRange) -> Record:
    return {"protocol": ports.protocol.name, "first": ports.first, "last": ports.last}
