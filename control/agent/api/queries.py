"""What dpctl can ask. The field names are a promise to scripts."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from control.agent.api.encryption import encryption_status
from control.agent.api.policies import policies
from control.agent.api.policy_facts import given_addresses, policy_facts, workloads
from control.agent.api.policy_impact import policy_impact
from control.agent.api.snapshot import take_snapshot
from control.agent.api.trace.start import node_of_source, start_trace
from control.agent.api.trace.tracer import trace_legs
from control.agent.dns import Dns
from control.agent.flows.dispatch import Flows
from control.agent.graph.recorder import GraphRecorder
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from control.snapshot import ForeignPolicies, Snapshot
from dataplane.addresses import Network
from dataplane.errors import DataplaneError
from dataplane.kernel.links import link_name
from dataplane.kernel.tags import TO_PODS_TABLE, TUNNEL_NAME, WIREGUARD_NAME
from dataplane.node.paths import Route
from dataplane.problems import one_line
from dataplane.state import Endpoint, Frontend

Record = dict[str, Any]

_FLOWS_IN_A_DUMP = 2000
_PATHS = {None: "unreachable", TUNNEL_NAME: "vxlan", WIREGUARD_NAME: "wireguard"}  # by link


def queries_of(
    view: AgentView,
    loop: Loop,
    flows: Flows,
    graph: GraphRecorder,
    dns: Dns,
    list_foreign_policies: Callable[[], list[ForeignPolicies]],
) -> dict[str, Callable[..., Any]]:
    """The function that answers each query, by the query's name. Each is called on its client's thread."""

    def facts(*, foreign_policies: bool = False) -> Snapshot | list[ForeignPolicies]:
        return list_foreign_policies() if foreign_policies else take_snapshot(view, loop)

    def on_the_loop(query: Callable[..., Any], *parts: object) -> Callable[..., Any]:
        return lambda **arguments: loop.call(partial(query, view, *parts, **arguments), Priority.QUERY)

    on_loop = {"services": services, "pods": pods, "nodes": nodes, "policies": policies}
    return {
        "status": partial(status, view),  # answers even while the loop is stuck
        "flows": flows.stream_recent,
        "active-flows": flows.stream_active,
        "follow-flows": flows.follow,
        "recent-flows": partial(flows.recent, _FLOWS_IN_A_DUMP),
        "graph": graph.answer,
        "own-node": partial(own_node, view),
        "facts": facts,
        "trace": partial(start_trace, view, loop, dns),
        "trace-source": partial(node_of_source, view, loop),
        "trace-legs": partial(trace_legs, view, loop),
        "pod-interface": lambda *, pod: loop.call(partial(pod_interface, view, pod), Priority.QUERY),
        "pod-node": partial(pod_node, view),
        "policy-impact": partial(policy_impact, view, loop, graph, dns),
        "policy-facts": on_the_loop(policy_facts),
        "workloads": on_the_loop(workloads),
        "given-addresses": on_the_loop(given_addresses, dns),
        "dns-list": dns.entries,
        "dns-flush": dns.flush,
        **{name: partial(loop.call, partial(query, view), Priority.QUERY) for name, query in on_loop.items()},
    }


def status(view: AgentView) -> Record:
    config, backend = view.network.node_config, view.backend
    return {
        "node": view.options.node_name,
        "version": version("dataplane-agent"),
        "ready": view.is_ready,
        "synced": view.is_synced,
        "backend": view.backend_name,
        "fallbackReason": one_line(str(view.fallback)) if view.fallback else None,
        "routing": view.options.routing,
        "encryption": encryption_status(view),
        "networkPolicy": view.options.network_policy,
        "mtu": config.pod_mtu if config else None,
        "podCIDRs": [str(cidr) for cidr in config.own.pod_cidrs] if config else [],
        "uplinks": [link.name for link in config.host_links.uplinks] if config else [],
        "problems": view.problem_lines(),
        "xdp": {"links": [], "reason": "only the eBPF backend has it"},
        "slowPath": [],
        **(backend.describe() if backend else {}),
    }


def own_node(view: AgentView) -> Record:
    own = view.cluster.own_node
    return {
        "addresses": [str(address) for address in own.addresses] if own else [],
        "podCIDRs": [str(cidr) for cidr in own.pod_cidrs] if own else [],
    }


def services(view: AgentView) -> list[Record]:
    """The frontends in the kernel, each named for its Service or pod, unless nothing accounts for it yet."""
    pod_names = {item.link.name: f"{item.pod_namespace}/{item.pod_name}" for item in view.attachments()}
    records = []
    for key, frontend in view.require_backend().read_frontends().items():
        exposure, owner = (
            view.cluster.exposures.get(key),
            next(iter(view.cluster.exposures.owners(key)), ""),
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


def pods(view: AgentView) -> list[Record]:
    programmed = view.require_backend().read_pod_links()
    records = [
        {
            "namespace": attachment.pod_namespace or None,
            "name": attachment.pod_name or None,
            "containerID": attachment.container_id,
            "interface": attachment.interface,
            "addresses": [str(address) for address in attachment.link.addresses],
            "link": attachment.link.name,
            "programmed": attachment.link.ifindex in programmed,
        }
        for attachment in view.attachments()
    ]
    return _sorted(records, "namespace", "name", "interface")


def pod_node(view: AgentView, /, *, pod: object) -> str:
    """The node of a pod that has a network of its own, by its namespace/name."""
    namespace, _, name = str(pod).partition("/")
    if (known := view.cluster.names.find_pod(namespace, name)) is None:
        raise DataplaneError(f"the agent knows no pod {pod}")
    if known.host_network:
        raise DataplaneError(f"the pod {pod} is on its node's network: run tcpdump on {known.node}")
    if not known.node:
        raise DataplaneError(f"the pod {pod} is on no node yet")
    return known.node


def pod_interface(view: AgentView, pod: object) -> Record:
    """The network namespace and the interface of a local pod."""
    named = [each for each in view.attachments() if f"{each.pod_namespace}/{each.pod_name}" == pod]
    for attachment in reversed(named):  # of several sandboxes, the latest
        if attachment.veth.netns.is_reachable():
            return {"netns": attachment.veth.netns.path, "interface": attachment.interface}
    if (node := pod_node(view, pod=pod)) != view.options.node_name:
        raise DataplaneError(f"the pod {pod} runs on {node}: ask there, or use `kubectl dataplane`")
    raise DataplaneError(
        f"the pod {pod} has no interface of this agent's: it has not started, or has finished"
    )


def nodes(view: AgentView) -> list[Record]:
    encryption = view.network.encryption
    encrypted = {
        key.destination: route
        for key, route in (encryption.routes.read() if encryption.config else {}).items()
        if key.table == TO_PODS_TABLE and route.via
    }
    routes = view.network.routes.read() | encrypted
    own = {view.options.node_name: view.cluster.own_node} if view.cluster.own_node else {}
    records = [
        {
            "name": name,
            "addresses": [str(address) for address in node.addresses],
            "routes": [_route(view, name, cidr, routes.get(cidr)) for cidr in node.pod_cidrs],
            "encryption": state.value if (state := encryption.state_of(name)) else None,
        }
        for name, node in (own | view.network.peers).items()
    ]
    return _sorted(records, "name")


def _route(view: AgentView, name: str, cidr: Network, route: Route | None) -> Record:
    is_own = name == view.options.node_name
    link = link_name(route.ifindex) if route and route.via else None
    if is_own:
        path = "local"
    elif route is None:
        path = "native" if view.options.routing == "native" else "missing"
    else:
        path = _PATHS.get(link, "direct")
    return {
        "podCIDR": str(cidr),
        "path": path,
        "link": link,
        "filtered": cidr in view.network.filtered,
        "probe": None if is_own else view.probe_status(name, cidr).value,
    }


def _sorted(records: list[Record], *fields: str) -> list[Record]:
    return sorted(records, key=lambda record: [record[field] or "" for field in fields])
