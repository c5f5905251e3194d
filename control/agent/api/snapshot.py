"""The agent's side of the doctor: its desired state, copied on the loop and spelled out off it."""

from collections.abc import Callable, Mapping
from functools import partial

from control.agent.agent import Agent
from control.agent.health.firewall import health_needs
from control.agent.loop import Priority
from control.model.exposure import ExposureKind
from control.snapshot import (
    SERVICES,
    Desired,
    Facts,
    ForeignPolicies,
    NodeFacts,
    as_hex,
    as_text,
    digests,
    own_namespace,
)
from dataplane.addresses import Network
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.hooks.links import required_hooks
from dataplane.ebpf.services import supported_part
from dataplane.node.paths import Route
from dataplane.problems import one_line
from dataplane.state import Peer, PeerPath, Tunnel


def facts_of(agent: Agent, *, foreign_policies: bool = False) -> Facts | list[ForeignPolicies]:
    """With `foreign_policies` it gives only those, which it asks the API server for."""
    if foreign_policies:
        return _foreign_policies(agent)
    spell_out = agent.loop.call(partial(_copy_desired, agent), Priority.QUERY)
    fallback, options = agent.choice.fallback, agent.options
    return Facts(
        node=options.node_name,
        namespace=own_namespace(),
        ready=agent.is_ready,
        problems=agent.problem_lines(),
        backend=agent.choice.name,
        fallback_cause=fallback.cause.value if fallback else None,
        fallback_reason=one_line(str(fallback)) if fallback else None,
        routing=options.routing,
        carries_services=options.services,
        cni_conf_dir=str(options.cni_conf_dir.absolute()),
        desired=spell_out() if spell_out else None,
    )


def _foreign_policies(agent: Agent) -> list[ForeignPolicies]:
    if agent.options.manifests:
        return []
    # Imported here, since an agent that follows files needs no client.
    from control.sources.api.foreign_policies import list_foreign_policies
    from control.sources.api.source import ApiSource

    assert isinstance(agent.source, ApiSource)
    return list_foreign_policies(agent.source.credentials)


def _copy_desired(agent: Agent) -> Callable[[], Desired] | None:
    """The values are frozen, so shallow copies may leave the loop."""
    network, backend = agent.network, agent.choice.backend
    if backend is None or (now := network.node_config) is None:
        return None
    peers, paths, routes = dict(network.peers), dict(network.paths), network.routes.claims.winners()
    tables = {table.noun: table.claims.winners() for table in network.tables}
    exposures = agent.cluster.exposures.winners()
    cluster_ips = {
        key: agent.cluster.exposures.owners(key)[0]
        for key, exposure in exposures.items()
        if exposure.kind is ExposureKind.CLUSTER_IP
    }
    maps = backend.wanted_entries() if isinstance(backend, EbpfBackend) else {}
    health = health_needs(agent.options, agent.cluster)

    def spell_out() -> Desired:
        frontends = {key: exposure.frontend for key, exposure in exposures.items()}
        if isinstance(backend, EbpfBackend):
            frontends = {key: supported_part(key, frontend) for key, frontend in frontends.items()}
        host_links = now.host_links
        return Desired(
            own=_describe(now.own, None, routes, None),
            peers={
                name: _describe(peer, paths.get(name), routes, now.tunnel) for name, peer in peers.items()
            },
            mtu=now.pod_mtu,
            attached_links={
                each.name: each.role.name for each in required_hooks(now.local_node(frozenset()))
            },
            node_networks=[
                str(each) for each in host_links.on_link if any(a in each for a in host_links.addresses)
            ],
            cluster_ips={str(key.address): service for key, service in cluster_ips.items()},
            tables={SERVICES: digests(frontends), **{noun: as_text(each) for noun, each in tables.items()}},
            maps={name: as_hex(entries.items()) for name, entries in maps.items()},
            health_ports=[(str(address), port) for address, port in health.ports],
            inside_addresses=list(map(str, health.inside)),
        )

    return spell_out


def _describe(
    node: Peer, path: PeerPath | None, routes: Mapping[Network, Route], tunnel: Tunnel | None
) -> NodeFacts:
    facts = NodeFacts(list(map(str, node.addresses)), list(map(str, node.pod_cidrs)))
    for cidr in path.pod_cidrs if path else ():
        route = routes.get(cidr)  # none under native routing
        if route is None or route.via:
            facts.routed.append(str(cidr))
        if route and tunnel and path and route.ifindex == tunnel.link.ifindex:
            facts.tunnelled.append(str(cidr))
            facts.tunnel_address = str(path.tunnel_address)
    return facts
