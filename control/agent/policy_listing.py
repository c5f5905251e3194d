"""The answer to `dpctl policies`."""

from collections.abc import Iterator
from typing import Any

from control.agent.agent import Agent
from control.model.policy.compiler import Guard
from control.model.policy.rulebook import Chapter
from dataplane.cni.ipam import Attachment
from dataplane.policy import secondary
from dataplane.policy.rules import Peers, Ports, Rule

Record = dict[str, Any]


def policies(agent: Agent) -> list[Record]:
    """`programmed` is whether the kernel has rules for the interface, if and only if any apply."""
    agent.policy.require_synced()
    held = agent.backend.read_policy_links()
    records = [
        {
            "namespace": pod.pod_namespace or None,
            "name": pod.pod_name or None,
            "interface": interface,
            "networks": sorted(guard.networks or ()),
            "programmed": programmed,
            "ingress": _rules(guard.ingress),
            "egress": _rules(guard.egress),
        }
        for pod in agent.pods.attachments()
        for interface, guard, programmed in _guards_of(agent, pod, held)
    ]
    return sorted(records, key=lambda each: (each["namespace"] or "", each["name"] or "", each["interface"]))


def _guards_of(agent: Agent, pod: Attachment, held: set[str]) -> Iterator[tuple[str, Guard, bool]]:
    compiler, link = agent.policy.compiler, pod.port.name
    own = compiler.guards.get(link, Guard(Chapter(), Chapter()))
    yield pod.interface, own, (link in held) == own.has_rules
    if guards := compiler.secondary_guards.get(link):
        has_table = any(secondary.remnants([pod.veth.netns]))
        is_programmed = has_table == any(guard.has_rules for guard in guards.values())
        yield from ((interface, guard, is_programmed) for interface, guard in guards.items())


def _rules(chapter: Chapter) -> list[Record]:
    return [{"tier": level.value, **_rule(rule)} for level, tier in chapter.tiers.items() for rule in tier]


def _rule(rule: Rule) -> Record:
    return {
        "policy": rule.policy,
        "rule": rule.name,
        "action": rule.action.value,
        "peers": None if rule.peers is None else list(map(_peers, rule.peers)),
        "ports": None if rule.ports is None else list(map(_ports, rule.ports)),
    }


def _peers(peers: Peers) -> str:
    return f"{peers.group.name} except {peers.but.name}" if peers.but else peers.group.name


def _ports(ports: Ports) -> Record:
    return {"protocol": ports.protocol.name, "first": ports.first, "last": ports.last}
