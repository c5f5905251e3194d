"""The guided run of `dpctl demo`. Each line that it prints about traffic was observed and checked."""

import sys
import time
from collections import Counter
from contextlib import ExitStack

from rich.console import Console

from control.lab import example, objects, xdp
from control.lab.cluster import Lab
from control.lab.example import CLUSTER_IPS, NODE_PORT, SERVER_PORT, SERVICE_PORT, Example
from control.lab.host import Host, LabError
from control.lab.node import Node
from control.lab.traffic import Answer, Connection, EchoServer, Transport, ask, eventually
from dataplane.addresses import parse_address, with_port
from dataplane.errors import DataplaneError

_TRANSPORTS: tuple[Transport, ...] = ("tcp", "udp")
_CONNECTIONS = 40  # so many that chance alone never leaves a backend out
_DPCTL_COMMANDS = ("status", "nodes", "pods", "services", "doctor")

_console = Console(highlight=False, markup=False, soft_wrap=True)


def run_demo() -> None:
    started = time.monotonic()
    _heading("Three nodes, each a network namespace with an agent that compiles and loads its datapath")
    with Lab(agent_args=["--backend=ebpf"], agents=False) as lab, ExitStack() as servers:
        xdp.prepare(lab, lab.nodes[0])
        lab.nodes[0].agent_args.append("--xdp=on")
        lab.start_agents()
        for node in lab.nodes:
            pod_cidrs = ", ".join(map(node.pod_cidr, lab.families))
            _line(f"{node.name}  {', '.join(node.addresses.values())}  pods {pod_cidrs}")

        _heading("Pods, networked through the CNI plugin, and the Service `web` in front of two of them")
        app = example.deploy(lab)
        for pod in lab.pods:
            _line(f"{pod.name:<6}  on {pod.node.name}  {', '.join(pod.addresses.values())}")
        _line(f"web     Service  {', '.join(CLUSTER_IPS.values())}")
        for host in (*app.servers, lab.outside):
            servers.enter_context(EchoServer(host, SERVER_PORT))

        _show_pod_to_pod(lab, app)
        _show_service(lab, app)
        _show_masquerade(lab, app)
        _show_node_port(lab, app)
        _show_dpctl(app.client.node)
        _show_flows(app)
        _show_trace(lab, app)
        _show_denial(lab, app)
    _heading(
        f"All traffic went as it should, and the cluster is gone again, in {time.monotonic() - started:.0f} s"
    )
    _line("To explore one yourself: dpctl lab up")


def _show_pod_to_pod(lab: Lab, app: Example) -> None:
    _heading("Pod to pod across nodes: the server sees the client's own address")
    server = app.servers[0]
    for family in lab.families:
        _show_exchange(app.client, server.address(family), server, seen_as=app.client)


def _show_service(lab: Lab, app: Example) -> None:
    _heading(f"Through the Service: {_CONNECTIONS} connections spread over its pods")
    for family in lab.families:
        for transport in _TRANSPORTS:
            _show_spread(app, CLUSTER_IPS[family], transport)


def _show_masquerade(lab: Lab, app: Example) -> None:
    _heading("Out of the cluster: the server sees the address of the client's node")
    for family in lab.families:
        _show_exchange(app.client, lab.internet[family], lab.outside, seen_as=app.client.node)


def _show_node_port(lab: Lab, app: Example) -> None:
    node = app.client.node
    _heading(f"From outside to a NodePort of {node.name}, which sends it on to another node in its driver")
    for family in lab.families:
        route, before = _route(lab.outside, node.address(family), NODE_PORT, "tcp"), xdp.packets_sent(node)
        try:
            with Connection(lab.outside, node.address(family), NODE_PORT) as connection:
                (server,) = {connection.ask().server for _ in range(_CONNECTIONS)}
        except OSError as error:
            raise LabError(f"{route}: {error}") from None
        if not (sent := xdp.packets_sent(node) - before):
            raise LabError(f"{route}: XDP forwarded nothing")
        _line(f"{route:<38}  {server} answered {_CONNECTIONS} requests; XDP forwarded {sent} packets")


def _show_dpctl(node: Node) -> None:
    _heading(f"What dpctl sees on {node.name}")
    for command in _DPCTL_COMMANDS:
        _show_command(node, command)


def _show_flows(app: Example) -> None:
    node, command = app.client.node, "flows --service web --last 5"
    _heading("Each connection leaves a record, a few seconds after it ends")
    eventually(lambda: node.dpctl(*command.split(), "-o", "json").stdout)
    _show_command(node, command)


def _show_trace(lab: Lab, app: Example) -> None:
    _heading("What would become of a connection, asked of the loaded programs")
    for destination in (f"default/web:{SERVICE_PORT}", f"{lab.internet[4]}:{SERVER_PORT}"):
        _show_command(app.client.node, f"trace default/{app.client.name} {destination}")


def _show_denial(lab: Lab, app: Example) -> None:
    _heading("A NetworkPolicy admits nobody to the web pods: the connection fails, and dpctl says why")
    server = app.servers[0]
    lab.apply(objects.network_policy("admit-nobody", example.SERVER_LABELS, policyTypes=["Ingress"]))
    trace = f"trace default/{app.client.name} default/{server.name}:{SERVER_PORT}"
    eventually(lambda: "admit-nobody" in server.node.dpctl(*trace.split()).stdout)
    route = _route(app.client, server.address(4), SERVER_PORT, "tcp")
    try:
        answer = ask(app.client, server.address(4), SERVER_PORT, timeout=0.3)
    except TimeoutError:
        _line(f"{route:<38}  no answer")
    else:
        raise LabError(f"{route}: expected no answer, but got {answer}")
    eventually(lambda: server.node.dpctl("flows", "--denied", "-o", "json").stdout)
    _show_command(server.node, "flows --denied")
    _show_command(server.node, trace, exit_code=1)


def _show_command(node: Node, command: str, exit_code: int = 0) -> None:
    done = node.dpctl(*command.split())
    if done.returncode != exit_code:
        raise LabError(f"dpctl {command} failed on {node.name}:\n{done.stdout}{done.stderr}")
    _console.print(f"\n{node.name}$ dpctl {command}", style="cyan")
    _console.print(done.stdout.rstrip())


def _show_exchange(client: Host, address: str, server: Host, seen_as: Host) -> None:
    route = _route(client, address, SERVER_PORT, "tcp")
    answer = _ask(client, address, SERVER_PORT, "tcp")
    source = seen_as.address(parse_address(address).version)
    if (answer.server, answer.source) != (server.name, source):
        raise LabError(f"{route}: expected {server.name} to see {source}, but got {answer}")
    _line(f"{route:<38}  {answer.server} saw {answer.source}")


def _show_spread(app: Example, address: str, transport: Transport) -> None:
    route = _route(app.client, address, SERVICE_PORT, transport)
    try:  # the agent may not have read the new Service yet
        eventually(lambda: ask(app.client, address, SERVICE_PORT, transport, timeout=0.2))
    except OSError as error:
        raise LabError(f"{route}: {error}") from None
    counts = Counter(_ask(app.client, address, SERVICE_PORT, transport).server for _ in range(_CONNECTIONS))
    if set(counts) != {server.name for server in app.servers}:
        raise LabError(f"{route}: expected answers from each of the Service's pods, but got {dict(counts)}")
    _line(f"{route:<38}  {', '.join(f'{name} answered {count}' for name, count in sorted(counts.items()))}")


def _ask(client: Host, address: str, port: int, transport: Transport) -> Answer:
    try:
        return ask(client, address, port, transport)
    except OSError as error:
        raise LabError(f"{_route(client, address, port, transport)}: {error}") from None


def _route(client: Host, address: str, port: int, transport: Transport) -> str:
    return f"{client.name} -> {transport.upper()} {with_port(parse_address(address), port)}"


def _heading(text: str) -> None:
    _console.print(f"\n{text}", style="bold")


def _line(text: str) -> None:
    _console.print(f"  {text}")


if __name__ == "__main__":
    try:
        run_demo()
    except DataplaneError as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
