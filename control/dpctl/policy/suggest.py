"""Gathers what a suggestion needs, and writes it as YAML under a comment that says what it rests on."""

import json
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from ipaddress import ip_network

import yaml

from control.dpctl.graph.command import ask_graph
from control.dpctl.graph.merge import summed, timestamp
from control.dpctl.output import Record, counted, duration_text
from control.dpctl.plugin.agents import Agents
from control.dpctl.policy.documents import Documents, can_be_in_policy
from control.dpctl.policy.observed import ANY_NODE, Observed, concerns, observe, service_of
from control.dpctl.policy.selectors import Selectors
from control.graph_edges import NodeGraph
from control.policy_facts import Labels, PolicyFacts
from dataplane.errors import DataplaneError
from dataplane.problems import printable, some_of

ReadObject = Callable[[str], Record | None]
"""Gives the API server's object at a path, or None if it has none or the user may not read it."""

_CLUSTER_POLICY_SCHEMA = "/openapi/v3/apis/policy.networking.k8s.io/v1alpha2"
_MOST_SERVICES, _MOST_LISTED = 100, 20
_SKEW_SECONDS, _WIDTH = 300, 110


def suggest(agents: Agents, read_object: ReadObject, namespace: str, since: float) -> str:
    graphs = agents.each(lambda agent: ask_graph(agent, since)).values()
    edges = [(edge, tally.counts) for edge, tally in summed(graphs).items() if concerns(edge, namespace)]
    services = sorted({service_of(edge.destination) or "" for edge, _ in edges if edge.destination.ip} - {""})
    node, facts = agents.first(
        lambda agent: agent.ask("policy-facts", PolicyFacts, services=services[:_MOST_SERVICES])
    )
    selectors = Selectors(
        read_object,
        lambda name: agents.everyone[node].ask("workloads", dict[str, list[Labels]], namespace=name),
    )
    observed = observe(edges, namespace, list(map(ip_network, facts.pod_cidrs)), facts.endpoints)
    if not (selectors.workloads_in(namespace) or observed.ingress or observed.egress):
        raise DataplaneError(f"the namespace {namespace} has no pods, and no traffic of any has been seen")
    given, about_names = _names_by_address(agents, read_object, namespace, observed, facts)
    begin, end = max(each.since for each in graphs), int(time.time())
    documents = Documents(namespace, f"{timestamp(begin)}/{timestamp(end)}", facts, selectors, given)
    manifests = documents.of(observed)
    missed = [*_gaps(agents, graphs), *_left_out(observed), *(f"- {each}" for each in selectors.missed)]
    remarks = [
        *about_names,
        *(f"- {each}" for each in (*selectors.remarks, *documents.remarks)),
        *_advice(observed, facts, selectors.workloads_in(namespace)),
    ]
    comment = [
        f"These policies allow what {counted(len(graphs), 'node')} saw of the namespace {namespace} from "
        f"{timestamp(begin)} to {timestamp(end)}, which is {duration_text(max(end - begin, 1))}. "
        "They are under audit: apply them, and `kubectl dataplane policy impact` shows what they would deny.",
        *(["", "Missed or left out:", *missed] if missed else ["Nothing was missed in that time."]),
        *(["", "To check:", *remarks] if remarks else []),
    ]
    lines = (
        line
        for text in comment
        for line in textwrap.wrap(printable(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
        or [""]
    )
    # JSON's copy shares nothing, so the YAML has no anchors.
    body = yaml.safe_dump_all(
        json.loads(json.dumps(manifests)), sort_keys=False, default_flow_style=None, width=_WIDTH
    )
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + body


def _names_by_address(
    agents: Agents, read_object: ReadObject, namespace: str, observed: Observed, facts: PolicyFacts
) -> tuple[dict[str, set[str]], list[str]]:
    """The addresses of the names that no rule can have as names, and remarks on those."""
    names = {peer.dns for peers in observed.egress.values() for peer in peers if peer.dns}
    why = "a rule cannot have such a name"
    if not facts.serves_cluster_policies:
        why = "the cluster has no ClusterNetworkPolicy"
    elif names and _lacks_domain_names(read_object(_CLUSTER_POLICY_SCHEMA)):
        why = "the CRD of ClusterNetworkPolicy is not of the experimental channel, which has domainNames"
    else:
        names = {name for name in names if not can_be_in_policy(name)}
    if not names:
        return {}, []
    given = defaultdict(set)
    for answer in agents.each(lambda agent: agent.ask("given-addresses", namespace=namespace)).values():
        for name in names:
            given[name].update(answer.get(name, ()))
    remarks = [
        f"- As {why}, these names are allowed by their recent addresses, which may change: "
        f"{', '.join(sorted(names))}."
    ]
    if unknown := sorted(name for name in names if not given[name]):
        remarks.append(f"- No address is remembered, and so none is allowed, for {', '.join(unknown)}.")
    return given, remarks


def _lacks_domain_names(schema: Record | None) -> bool:
    text = json.dumps(schema)
    return '"networks"' in text and '"domainNames"' not in text


def _gaps(agents: Agents, graphs: Collection[NodeGraph]) -> Iterator[str]:
    if unheard := agents.everyone.keys() - {each.node for each in graphs}:
        yield f"- The traffic of {some_of(unheard)} is not known."
    earliest = min(each.since for each in graphs)
    if late := [each.node for each in graphs if each.since > earliest + _SKEW_SECONDS]:
        yield f"- Of the time since {timestamp(earliest)}, {some_of(late)} recorded only a part."
    if lossy := [each.node for each in graphs if each.uncounted]:
        yield f"- The netlink backend of {some_of(lossy)} has missed some connections."


def _left_out(observed: Observed) -> Iterator[str]:
    for reason, connections in sorted(observed.left_out.items()):
        more = f", and {len(connections) - _MOST_LISTED} more" if len(connections) > _MOST_LISTED else ""
        yield f"- These get no rule, as {reason}: {', '.join(sorted(connections)[:_MOST_LISTED])}{more}."


def _advice(observed: Observed, facts: PolicyFacts, workloads: Collection[str]) -> Iterator[str]:
    if silent := sorted(set(workloads) - observed.ingress.keys() - observed.egress.keys()):
        yield f"- No connection needs a rule for {', '.join(silent)}, which will reach only DNS."
    if any(ANY_NODE in peers for peers in (*observed.ingress.values(), *observed.egress.values())):
        yield "- Some rules list the addresses of today's nodes. Widen those to cover new nodes too."
    if not facts.dns_servers:
        yield "- No DNS server is known, so only the queries that were seen are allowed."
