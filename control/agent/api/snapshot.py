"""The agent's side of the doctor: a snapshot of its desired state, which costs the loop only a copy."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from control.agent.health.firewall import health_needs
from control.agent.loop import Loop, Priority
from control.agent.view import AgentView
from control.model.exposure import ExposureKind
from control.snapshot import (
    SERVICES,
    Desired,
    NodeSnapshot,
    Snapshot,
    as_hex,
    as_text,
    digests,
    own_namespace,
)
from dataplane.addresses import Network
from dataplane.ebpf.hooks.links import required_hooks
from dataplane.node.encryption.encryption import Encryption
from dataplane.node.paths import Route
from dataplane.problems import one_line
from dataplane.state import Peer, PeerPath, Tunnel


def take_snapshot(view: AgentView, loop: Loop) -> Snapshot:
    to_text = loop.call(partial(_copy_desired, view), Priority.QUERY)
    fallback, options = view.fallback, view.options
    return Snapshot(
        node=options.node_name,
        namespace=own_namespace(),
        ready=view.is_ready,
        problems=view.problem_lines(),
        backend=view.backend_name,
        fallback_cause=fallback.cause.value if fallback else None,
        fallback_reason=one_line(str(fallback)) if fallback else None,
        routing=options.routing,
        carries_services=options.services,
        cni_conf_dir=str(options.cni_conf_dir.absolute()),
        desired=to_text() if to_text else None,
    )


def _copy_desired(view: AgentView) -> Callable[[], Desired] | None:
    """Copy the desired state, and return a function that turns the copy into text on any thread.

    The values are frozen, so shallow copies are enough.
    """
    network, backend = view.network, view.backend
    if backend is None or (config := network.node_config) is None:
        return None
    peers, paths, routes = dict(network.peers), dict(network.paths), network.routes.claims.winners()
    tables = {table.noun: table.claims.winners() for table in (*network.tables, network.encryption.routes)}
    encryption = {
        name: _encryption_of(name, peer, network.encryption)
        for name, peer in peers.items()
        if config.encryption
    }
    own_port = config.encryption.link.port if config.encryption and config.encryption.link else None
    exposures = view.cluster.exposures.winners()
    cluster_ips = {
        key: view.cluster.exposures.owners(key)[0]
        for key, exposure in exposures.items()
        if exposure.kind is ExposureKind.CLUSTER_IP
    }
    maps = backend.wanted_entries()
    health = health_needs(view.options, view.cluster)

    def to_text() -> Desired:
        frontends = {key: each.frontend for key, each in exposures.items()}
        host_links = config.host_links
        return Desired(
            own=replace(_describe(config.own, None, routes, None), wireguard_port=own_port),
            peers={
                name: replace(
                    _describe(peer, paths.get(name), routes, config.tunnel), **encryption.get(name, {})
                )
                for name, peer in peers.items()
            },
            mtu=config.pod_mtu,
            attached_links={
                each.name: each.role.name for each in required_hooks(config.local_node(frozenset()))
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

    return to_text


def _encryption_of(name: str, peer: Peer, encryption: Encryption) -> dict[str, Any]:
    state, session = encryption.state_of(name), encryption.session_of(name)
    handshake = session and session.last_handshake
    return {
        "encryption": state.value if state else None,
        "is_encrypted": bool(encryption.routes.claims.keys_of(name)),
        "wireguard_port": peer.wireguard.port if peer.wireguard else None,
        "handshake_seconds": time.monotonic() - handshake if handshake else None,
    }


def _describe(
    node: Peer, path: PeerPath | None, routes: Mapping[Network, Route], tunnel: Tunnel | None
) -> NodeSnapshot:
    node_snapshot = NodeSnapshot(list(map(str, node.addresses)), list(map(str, node.pod_cidrs)))
    for cidr in path.pod_cidrs if path else ():
        route = routes.get(cidr)  # none under native routing
        if route is None or route.via:
            node_snapshot.routed.append(str(cidr))
        if route and tunnel and path and route.ifindex == tunnel.link.ifindex:
            node_snapshot.tunnelled.append(str(cidr))
            node_snapshot.tunnel_address = str(path.tunnel_address)
    return node_snapshot
