"""The desired state, written into maps, with the programs on the right links."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from pyroute2 import IPRoute

from dataplane.addresses import Address, gateway_of, host_network
from dataplane.ebpf import attach
from dataplane.ebpf.attach import Hook
from dataplane.ebpf.claimed import ClaimedMap
from dataplane.ebpf.loader import Datapath
from dataplane.ebpf.maps import MapFullError
from dataplane.ebpf.services import ServiceMaps
from dataplane.ebpf.sweep import sweep
from dataplane.errors import DataplaneError
from dataplane.node.netlink import link_exists
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath, PodPort, Uplink

log = logging.getLogger(__name__)

_THIS_NODE = ""  # as an owner of claims it sorts first, so it wins
_MAX_MTU = 0xFFFF


class EbpfBackend:
    name = "ebpf"

    def __init__(
        self, datapath: Datapath, netlink: IPRoute, problems: Problems, tcp_idle_timeout: float
    ) -> None:
        self._datapath, self._netlink, self._problems = datapath, netlink, problems
        self._maps = {
            name: ClaimedMap(datapath.maps[name])
            for name in ("links", "pods", "networks", "unmasqueraded", "tunnel_peers")
        }
        self._services = ServiceMaps(datapath.maps["frontends"], datapath.maps["backends"])
        self._settings = {**datapath.maps["settings"].get(0), "tcp_idle_timeout": int(tcp_idle_timeout * 1e9)}
        self._links: dict[int, Uplink] = {}
        self._ports: dict[int, PodPort] = {}
        self._live_flows = 0
        self._active = False

    def set_node(self, node: LocalNode) -> None:
        links = {link.ifindex: link for link in node.links if link.mac}
        gateways = [gateway_of(cidr) for cidr in node.pod_cidrs]
        places = dict.fromkeys(node.pod_cidrs, "local_pods")
        places |= dict.fromkeys(map(host_network, (*node.addresses, *gateways)), "this_node")
        self._maps["networks"].set(_THIS_NODE, {key: {"place": place} for key, place in places.items()})
        self._maps["unmasqueraded"].set(_THIS_NODE, dict.fromkeys(node.unmasqueraded, 1))
        self._maps["links"].set(_THIS_NODE, {index: _encode_link(link) for index, link in links.items()})
        self._settings |= {
            "gateways": _by_family(gateways),
            "tunnel_address": node.tunnel.address if node.tunnel else None,
            "tunnel_ifindex": node.tunnel.link.ifindex if node.tunnel else 0,
            "tunnel_port": node.tunnel.port if node.tunnel else 0,
        }
        self._have_flows_reviewed()
        former, self._links = self._links, links
        if self._active:
            for index in former.keys() - links.keys():
                attach.detach(self._netlink, index)
            for index in links.keys() - former.keys():
                self._attach(index, links[index].name, "uplink")

    def update_peers(self, changes: Mapping[str, PeerPath | None]) -> None:
        for name, path in changes.items():
            path = path or PeerPath((), (), None)
            places = dict.fromkeys(path.pod_cidrs, "peer_pods")
            places |= dict.fromkeys(map(host_network, path.direct_addresses), "peer_node")
            self._maps["networks"].set(name, {key: {"place": place} for key, place in places.items()})
            self._maps["tunnel_peers"].set(name, {path.tunnel_address: 1} if path.tunnel_address else {})
        self._have_flows_reviewed()

    def update_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        if self._services.update(changes):
            self._have_flows_reviewed()
        self._report_shortages()

    def add_pod(self, port: PodPort) -> None:
        pods = self._maps["pods"]
        entry = {"ifindex": port.ifindex, "pod_mac": port.pod_mac, "host_mac": port.host_mac}
        self._ports[port.ifindex] = port
        if pods.set(port.name, dict.fromkeys(port.addresses, entry)):
            self._have_flows_reviewed()
        if pods.unplaced.intersection(port.addresses):
            raise MapFullError(self._datapath.maps["pods"])
        if self._active:
            self._attach(port.ifindex, port.name, "pod")

    def remove_pod(self, port: PodPort) -> None:
        self._ports.pop(port.ifindex, None)
        self._maps["pods"].set(port.name, {})
        self._have_flows_reviewed()

    def activate(self) -> None:
        for claimed in self._maps.values():
            claimed.prune()
        self._services.prune()
        self._have_flows_reviewed()
        self._attach_all()
        self._active = True
        for link in list(self._netlink.link("dump")):
            if link["index"] not in self._links and link["index"] not in self._ports:
                attach.detach(self._netlink, link["index"])
        self._datapath.drop_other_loads()

    def maintain(self) -> None:
        if any([self._services.tidy(), *(claimed.retry() for claimed in self._maps.values())]):
            self._have_flows_reviewed()
        self._report_shortages()
        self._live_flows = sweep(self._datapath)

    def repair(self) -> None:
        for name in self._attach_all():
            log.warning("attached the datapath to %s again", name)

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        return self._services.read()

    def read_pod_links(self) -> set[int]:
        wanted = attach.name_of(self._datapath.programs["from_pod"])
        known = {pod["ifindex"] for _, pod in self._datapath.maps["pods"].items()}
        return {index for index in known if attach.filter_name(self._netlink, index, Hook.INGRESS) == wanted}

    def describe(self) -> dict[str, Any]:
        return {
            "flows": {"live": self._live_flows, "capacity": self._datapath.maps["flows"].capacity},
            "programs": {
                name: {"id": program.id, "verifiedInstructions": program.verified_instructions}
                for name, program in self._datapath.programs.items()
            },
        }

    def _have_flows_reviewed(self) -> None:
        self._settings["generation"] = (self._settings["generation"] + 1) % 2**32
        self._datapath.maps["settings"].put(0, self._settings)

    def _attach(self, ifindex: int, name: str, kind: str) -> bool:
        programs = self._datapath.programs
        hooks = {Hook.INGRESS: programs[f"from_{kind}"], Hook.EGRESS: programs[f"to_{kind}"]}
        return bool(attach.attach(self._netlink, ifindex, name, hooks))

    def _attach_all(self) -> list[str]:
        """Uplinks first, so that replies find their way once pods' packets take ours."""
        links = [(index, link.name, "uplink") for index, link in self._links.items()]
        links += [(index, port.name, "pod") for index, port in self._ports.items()]
        attached, failures = [], []
        for ifindex, name, kind in links:
            try:
                if self._attach(ifindex, name, kind):
                    attached.append(name)
            except DataplaneError as error:
                if link_exists(ifindex):
                    failures.append(str(error))
        if failures:
            raise DataplaneError("; ".join(failures))
        return attached

    def _report_shortages(self) -> None:
        lines = [
            f"{MapFullError(self._datapath.maps[name])}; some entries are left out"
            for name, claimed in self._maps.items()
            if claimed.unplaced
        ]
        if self._services.unplaced:
            lines.append(
                f"{self._services.shortage}, so some Service ports are missing or out of date; "
                "raise --max-frontends or --max-backends"
            )
        self._problems.set("full maps", *lines)


def _by_family(addresses: Iterable[Address]) -> list[Address | None]:
    found = {address.version: address for address in addresses}
    return [found.get(4), found.get(6)]


def _encode_link(link: Uplink) -> dict[str, Any]:
    return {"sources": _by_family(link.sources), "mac": link.mac, "mtu": min(link.mtu, _MAX_MTU)}
