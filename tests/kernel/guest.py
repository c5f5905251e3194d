"""Runs inside the emulator: starts a small lab, sends traffic, and prints what it saw as JSON."""

import json
import platform
import subprocess
import sys
import time
from itertools import product

from control.dpctl.client import ask_agent
from control.lab import example, xdp
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask, eventually
from dataplane.ebpf import previous, syscall
from dataplane.ebpf.layout import MAPS

# Emulation is tens of times slower than the machine.
READY_SECONDS = 1200
ANSWER_SECONDS = 20
MAP_CREATE, HASH, ARRAY = 0, 1, 2


def progress(step):
    print(f"{time.monotonic():.0f} s: {step}", file=sys.stderr)


def exchange(client, address, port, protocol):
    try:
        answer = eventually(lambda: ask(client, address, port, protocol), ANSWER_SECONDS)
    except OSError as error:
        progress(f"no answer from {address} to {client.name}")
        return {"error": repr(error)}
    return {"server": answer.server, "source": answer.source}


def observe_traffic(lab):
    client, (server,) = example.deploy(lab)
    exchanges = {}
    with EchoServer(server, example.SERVER_PORT), EchoServer(lab.outside, example.SERVER_PORT):
        for family, protocol in product(lab.families, ("tcp", "udp")):
            destinations = {
                "pod": (server.address(family), example.SERVER_PORT),
                "service": (example.CLUSTER_IPS[family], example.SERVICE_PORT),
                "internet": (lab.internet[family], example.SERVER_PORT),
            }
            for name, (address, port) in destinations.items():
                exchanges[f"{name} {family} {protocol}"] = exchange(client, address, port, protocol)
            for origin in (lab.outside, client.node):
                door = client.node.address(family), example.NODE_PORT
                exchanges[f"{origin.name} {family} {protocol}"] = exchange(origin, *door, protocol)
    return {"exchanges": exchanges, "client": client.addresses, "node": client.node.addresses}


def leave_flow_table(node):
    """An empty one of another size, so that the agent's compile includes the programs that carry flows."""
    node.bpffs_dir.mkdir()
    for name, kind, capacity in (("flows", ARRAY, 16), ("flow_index", HASH, 32), ("flow_layout", ARRAY, 1)):
        spec = MAPS[name]
        attributes = syscall._attributes("4I", kind, spec.key.size, spec.value.size, capacity)
        descriptor = syscall._call(MAP_CREATE, attributes)
        syscall.pin(descriptor, node.bpffs_dir / spec.pin)
    syscall.update(descriptor, bytes(4), spec.value.encode({"text": previous.description()}))


def main():
    with Lab(nodes=2, agents=False) as lab:
        xdp.prepare(lab, lab.nodes[0])
        lab.nodes[0].agent_args += ["--backend=ebpf", "--xdp=on"]
        lab.nodes[1].agent_args.append("--backend=netlink")
        leave_flow_table(lab.nodes[0])
        progress("starting the agents")
        # To the console, which is there to read even if the guest never finishes.
        subprocess.Popen(
            ["tail", "-qF", *(node.directory / "agent.log" for node in lab.nodes)], stdout=sys.stderr
        )
        lab.start_agents(READY_SECONDS)
        progress("sending traffic")
        traffic = observe_traffic(lab)
        status = ask_agent(lab.nodes[0].state_dir, "status")
        log = lab.nodes[0].agent_log()
    print(json.dumps({"release": platform.release(), "status": status, "log": log, **traffic}))


if __name__ == "__main__":
    main()
