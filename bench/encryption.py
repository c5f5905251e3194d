"""Pods' traffic under `--encryption require`, against bare WireGuard between two nodes.

It always runs in an emulated machine, whose kernel is sure to have WireGuard.
"""

from bench import emulated
from bench.paths import Endpoints, node_to_node, service_to
from bench.report import Result
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.traffic import EchoServer
from tests.harness.encryption import check_paths, start_encrypted
from tests.harness.lab.crowd import PORT
from tests.harness.vm import uplinks
from tests.harness.vm.emulator import is_guest
from tests.harness.wiretap import wiretap

_BASELINE = "bare WireGuard"
_PODS_MTU = 1440


def run_suite(plan: Selection) -> list[Result]:
    if not is_guest():
        return emulated.run_in_guest("encryption", plan)
    counts = {
        _BASELINE: _bare(plan),
        "agent": _encrypted(plan, "ebpf"),
        "fallback": _encrypted(plan, "netlink"),
    }
    return emulated.compare("encrypted", counts, _BASELINE)


def _bare(plan: Selection) -> emulated.Counts:
    with Lab(2, agents=False) as lab, uplinks.wireguard(lab) as link:
        for node in lab.nodes:
            node.ip([f"link set {link} mtu {_PODS_MTU}"])
        return emulated.count(plan, node_to_node(lab))


def _encrypted(plan: Selection, backend: str) -> emulated.Counts:
    with Lab(2, agent_args=[f"--backend={backend}", "--encryption=require"], agents=False) as lab:
        start_encrypted(lab)
        routes = service_to(1, lab)
        for route in routes.values():
            _verify(lab, route)
        return emulated.count(plan, routes)


def _verify(lab: Lab, route: Endpoints) -> None:
    with wiretap(lab) as clear, EchoServer(route.server, PORT):
        check_paths([(route.client, route.address, PORT)])
    if clear:
        raise LabError(f"the path to {route.address} is not encrypted")
