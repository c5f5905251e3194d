"""Runs inside the emulator: starts a small lab, sends traffic, and prints what it saw as JSON."""

import json
import platform
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

from control.dpctl.client import LocalAgent, ask_agent
from control.dpctl.trace_paths import trace_on
from control.lab import example, xdp
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask, eventually
from dataplane.c_sources import joined_source
from dataplane.ebpf.load import migration
from dataplane.ebpf.load.compilation import compile_and_pin
from dataplane.ebpf.map_sizes import constants_for
from dataplane.ebpf.maps import Map
from dataplane.limits import Limits
from tests.harness.vm.emulator import is_guest
from tests.harness.world import World

# Emulation is tens of times slower than the machine.
READY_SECONDS = 1200
ANSWER_SECONDS = 20

VERIFIER_BUDGET = 200_000  # of the 1,000,000 steps that a kernel allows


def progress(step):
    print(f"{time.monotonic():.0f} s: {step}", file=sys.stderr)


def copy_logs_to_console(lab) -> None:
    """Show the agents' logs on the guest's console, which is there to read even if it never finishes."""
    if is_guest():
        with Path("/dev/console").open("wb") as console:
            logs = (node.directory / "agent.log" for node in lab.nodes)
            tail = subprocess.Popen(["tail", "-F", *logs], stdout=console)
        lab.topology.resources.callback(tail.wait)
        lab.topology.resources.callback(tail.kill)


class SlowWorld(World):
    """A world whose agents have an emulated machine's time to start."""

    def start(self):
        copy_logs_to_console(self.lab)
        self.lab.start_agents(READY_SECONDS)


def exchange(client, address, port, protocol):
    try:
        answer = eventually(lambda: ask(client, address, port, protocol), ANSWER_SECONDS)
    except OSError as error:
        progress(f"no answer from {address} to {client.name}")
        return {"error": repr(error)}
    return {"server": answer.server, "source": answer.source}


def pod_behind_the_tunnel(lab):
    node = lab.add_node()
    node.start_agent("--backend=netlink", wait=False)
    node.wait_until_ready(READY_SECONDS)
    return lab.add_pod(node, "far")


def observe_traffic(lab):
    client, (server,) = example.deploy(lab)
    far = pod_behind_the_tunnel(lab)
    exchanges = {}
    with ExitStack() as servers:
        for host in (server, far, lab.outside):
            servers.enter_context(EchoServer(host, example.SERVER_PORT))
        for family, protocol in product(lab.families, ("tcp", "udp")):
            destinations = {
                "pod": (server.address(family), example.SERVER_PORT),
                "tunnel": (far.address(family), example.SERVER_PORT),
                "service": (example.CLUSTER_IPS[family], example.SERVICE_PORT),
                "internet": (lab.internet[family], example.SERVER_PORT),
            }
            for name, (address, port) in destinations.items():
                exchanges[f"{name} {family} {protocol}"] = exchange(client, address, port, protocol)
            for origin in (lab.outside, client.node):
                frontend = client.node.address(family), example.NODE_PORT
                exchanges[f"{origin.name} {family} {protocol}"] = exchange(origin, *frontend, protocol)
        for node, protocol in product(lab.nodes, ("tcp", "udp")):
            exchanges[f"localhost {node.name} {protocol}"] = exchange(
                node, "127.0.0.1", example.NODE_PORT, protocol
            )
    return {"exchanges": exchanges, "client": client.addresses, "node": client.node.addresses}


def leave_flow_table(node):
    """Pin an empty flow table of another size, so that the agent has flows to migrate."""
    (programs := node.bpffs_dir / "programs/earlier").mkdir(parents=True)
    constants = constants_for(Limits(16, 16, 16))
    # Without a program, bcc would give the maps no type information, and 6.1 would tell them from ours.
    source = joined_source("lib/maps.h") + "\nint nothing(struct __sk_buff *skb) { return 0; }"
    compile_and_pin(source, constants, node.bpffs_dir, programs)
    with closing(Map(node.bpffs_dir, "flow_layout")) as layout:
        layout.put(0, {"text": migration.description()})


def main():
    with Lab(nodes=2, agents=False, far_nodes=[3]) as lab:
        xdp.prepare(lab, lab.nodes[0])
        lab.nodes[0].agent_args += ["--backend=ebpf", "--xdp=on"]
        lab.nodes[1].agent_args.append("--backend=netlink")
        leave_flow_table(lab.nodes[0])
        progress("starting the agents")
        copy_logs_to_console(lab)
        lab.start_agents(READY_SECONDS)
        progress("sending traffic")
        traffic = observe_traffic(lab)
        progress("tracing")
        ends = {"source": "default/client", "destination": "default/web", "port": 80}
        traced = trace_on(LocalAgent(lab.nodes[0].state_dir, READY_SECONDS), **ends)
        status = ask_agent(lab.nodes[0].state_dir, "status")
        peers = ask_agent(lab.nodes[0].state_dir, "nodes")
        log = lab.nodes[0].agent_log()
    system = {"release": platform.release(), "machine": platform.machine()}
    seen = {**system, "status": status, "peers": peers, "log": log, "trace": traced, **traffic}
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
