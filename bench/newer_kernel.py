"""Traffic across nodes with what Linux 6.12 adds: netkit for the agent, and a flowtable for kube-proxy."""

import json

from bench import emulated
from bench.contenders import AGENT, Contender, incumbents
from bench.paths import PATHS, EndpointsByFamily, service_to
from bench.report import Result
from bench.suite import Selection
from bench.verify import verify
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.traffic import Connection, EchoServer
from tests.harness.lab.crowd import PORT
from tests.harness.vm.emulator import is_guest
from tests.harness.vm.guest import READY_SECONDS, copy_logs_to_console

_BASELINE = "kube-proxy"
_OFFLOAD_AFTER_PACKETS = 20  # kindnet's default


def run_suite(plan: Selection) -> list[Result]:
    if not is_guest():
        return emulated.run_in_guest("newer-kernel", plan)
    counts = _incumbents(plan) | _agents(plan)
    return emulated.compare("across-nodes on 6.12", counts, _BASELINE)


def _agents(plan: Selection) -> dict[str, emulated.Counts]:
    counts = {}
    with Lab(2, agent_args=["--backend=ebpf"], agents=False) as lab:
        copy_logs_to_console(lab)
        for kind in ("veth", "netkit"):
            for node in lab.nodes:
                node.start_agent(f"--pod-link={kind}", wait=False)
            for node in lab.nodes:
                node.wait_until_ready(READY_SECONDS)
            routes = _verified(AGENT, lab)
            if f"    {kind} " not in routes[4].client.run("ip", "-details", "link", "show", "eth0"):
                raise LabError(f"the pods got no {kind}")
            counts[kind] = emulated.count(plan, routes)
            for pod in list(lab.pods):
                lab.remove_pod(pod)
            for node in lab.nodes:
                node.stop_agent()
    return counts


def _incumbents(plan: Selection) -> dict[str, emulated.Counts]:
    contender = incumbents()[-1]
    with contender.cluster() as lab:
        routes = _verified(contender, lab)
        plain = emulated.count(plan, routes)
        for node in lab.nodes:
            _add_flowtable(node)
        for route in routes.values():
            with EchoServer(route.server, PORT), Connection(route.client, route.address, PORT) as connection:
                for _ in range(2 * _OFFLOAD_AFTER_PACKETS):
                    connection.ask()
                if not all("[OFFLOAD]" in node.run("cat", "/proc/net/nf_conntrack") for node in lab.nodes):
                    raise LabError("the flowtable took no connection")
        return {_BASELINE: plain, "with flowtable": emulated.count(plan, routes)}


def _verified(contender: Contender, lab: Lab) -> EndpointsByFamily:
    routes = service_to(1, lab)
    for route in routes.values():
        verify(PATHS[0], contender, lab, route)
    return routes


def _add_flowtable(node: Node) -> None:
    """Offload established connections on all of the node's links, as kindnet's fast path does."""
    links = [link["ifname"] for link in json.loads(node.run("ip", "-json", "link", "show", "type", "veth"))]
    node.set_sysctls({"netfilter/nf_conntrack_acct": "1"})
    table = f"""table inet fast_path {{
        flowtable fast {{ hook ingress priority 0; devices = {{ {", ".join(links)} }}; }}
        chain forwarded {{
            type filter hook forward priority mangle
            ct state established ct packets > {_OFFLOAD_AFTER_PACKETS} flow add @fast
        }}
    }}"""
    node.run("nft", "-f", "-", stdin=table)
