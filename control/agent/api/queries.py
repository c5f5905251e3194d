"""What dpctl can ask. The field names are a promise to scripts."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from control.agent.agent import Agent
from control.agent.api.policies import policies
from control.agent.api.snapshot import facts_of
from control.agent.api.trace.tracer import trace
from control.agent.loop import Priority
from dataplane.addresses import Network
from dataplane.kernel.links import link_name
from dataplane.kernel.tags import TUNNEL_NAME
from dataplane.node.paths import Route
from dataplane.problems import one_line
from dataplane.state import Endpoint, Frontend

Record = dict[str, Any]

_FLOWS_IN_A_DUMP = 2000


def queries_of(agent: Agent) -> dict[str, Callable[..., Any]]:
    on_loop = {"services": services, "pods": pods, "nodes": nodes, "policies": policies}
    return {
        "status": partial(status, agent),  # answers even while the loop is stuck
        "flows": agent.flows.stream_recent,
        "active-flows": agent.flows.stream_active,
        "follow-flows": agent.flows.follow,
        "recent-flows": partial(agent.flows.recent, _FLOWS_IN_A_DUMP),
        "facts": partial(facts_of, agent),
        "trace": partial(trace, agent),
        "dns-list": agent.dns.entries,
        "dns-flush": agent.dns.flush,
        **{
            name: partial(agent.loop.call, partial(query, agent), Priority.QUERY)
            for name, query in on_loop.items()
        },
    }


def status(agent: Agent) -> Record:
    now, choice, backend = agent.network.node_config, agent.choice, agent.choice.backend
    return {
        "node": agent.options.node_name,
        "version": version("dataplane-agent"),
        "ready": agent.is_ready,
        "synced": agent.synced and agent.policy.is_synced,
        "backend": choice.name,
        "fallbackReason": one_line(str(choice.fallback)) if choice.fallback else None,
        "routing": agent.options.routing,
        "networkPolicy": agent.policy.mode,
        "mtu": now.pod_mtu if now else None,
        "podCIDRs": [str(cidr) for cidr in now.own.pod_cidrs] if now else [],
        "uplinks": [link.name for link in now.host_links.uplinks] if now else [],
        "problems": agent.problem_lines(),
        "xdp": {"links": [], "reason": "only the eBPF backend has it"},
        "slowPath": [],
        **(backend.describe() if backend else {}),
    }


def services(agent: Agent) -> list[Record]:
    """A host port has its pod's name. An entry that nothing accounts for yet has none."""
    pod_names = {item.port.name: f"{item.pod_namespace}/{item.pod_name}" for item in agent.pods.attachments()}
    records = []
    for key, frontend in agent.backend.read_frontends().items():
        exposure, owner = (
            agent.cluster.exposures.get(key),
            next(iter(agent.cluster.exposures.owners(key)), ""),
        )
        namespace, _, name = pod_names.get(owner, owner).partition("/")
        records.append(
            {
                "namespace": namespace or None,
                "name": name or None,
                "type": exposure.kind.value if exposure else None,
                "address": str(key.address),
                "port": key.port,
                "protocol": key.protocol.name,
                **_frontend(frontend),
            }
        )
    return _sorted(records, "namespace", "name", "type", "address", "port", "protocol")


def _frontend(frontend: Frontend) -> Record:
    outsiders, ranges = frontend.outsider_backends, frontend.source_ranges
    return {
        "backends": _backends(frontend.backends),
        "externalBackends": None if outsiders is None else _backends(outsiders),
        "affinitySeconds": frontend.affinity.seconds if frontend.affinity else None,
        "sourceRanges": None if ranges is None else sorted(map(str, ranges)),
    }


def _backends(endpoints: frozenset[Endpoint]) -> list[Record]:
    return [{"address": str(endpoint.address), "port": endpoint.port} for endpoint in sorted(endpoints)]


def pods(agent: Agent) -> list[Record]:
    programmed = agent.backend.read_pod_links()
    records = [
        {
            "namespace": attachment.pod_namespace or None,
            "name": attachment.pod_name or None,
            "containerID": attachment.container_id,
            "interface": attachment.interface,
            "addresses": [str(address) for address in attachment.port.addresses],
            "link": attachment.port.name,
            "programmed": attachment.port.ifindex in programmed,
        }
        for attachment in agent.pods.attachments()
    ]
    return _sorted(records, "namespace", "name", "interface")


def nodes(agent: Agent) -> list[Record]:
    routes = agent.network.routes.read()
    own = {agent.options.node_name: agent.cluster.own_node} if agent.cluster.own_node else {}
    records = [
        {
            "name": name,
            "addresses": [str(address) for address in node.addresses],
            "routes": [_route(agent, name, cidr, routes.get(cidr)) for cidr in node.pod_cidrs],
        }
        for name, node in (own | agent.network.peers).items()
    ]
    return _sorted(records, "name")


def _route(agent: Agent, name: str, cidr: Network, route: Route | None) -> Record:
    is_own = name == agent.options.node_name
    link = link_name(route.ifindex) if route and route.via else None
    if is_own:
        path = "local"
    elif route is None:
        path = "native" if agent.options.routing == "native" else "missing"
    else:
        path = "unreachable" if not link else "vxlan" if link == TUNNEL_NAME else "direct"
    return {
        "podCIDR": str(cidr),
        "path": path,
        "link": link,
        "filtered": cidr in agent.network.filtered,
        "probe": None if is_own else agent.reachability.findings.latest(name, cidr).value,
    }


def _sorted(records: list[Record], *fields: str) -> list[Record]:
    return sorted(records, key=lambda record: [record[field] or "" for field in fields])
