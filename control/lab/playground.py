"""The process behind `dpctl lab up`: it holds a cluster and its web servers until it is killed."""

import os
import socket
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

from control.defaults import STATE_DIRS_VARIABLE
from control.lab import example
from control.lab.background import SHOP_SOCKET, BackgroundLab, HostRecord
from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.node import Node
from control.lab.shop import Shop
from control.lab.traffic import eventually
from dataplane.addresses import parse_address
from dataplane.errors import DataplaneError


class _DualStackServer(ThreadingTCPServer):
    address_family = socket.AF_INET6
    daemon_threads = True


def _serve_http(host: Host) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(f"{host.name} saw {parse_address(self.client_address[0])}\n".encode())

        def log_message(self, *_: object) -> None:
            """Requests are not logged: nothing would limit the log's size."""

    with host.entered():
        server = _DualStackServer(("::", example.SERVER_PORT), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _serves_example(node: Node) -> bool:
    """It asks rather than connects, since a failed attempt would stay on the service map."""
    ports = [each for each in node.dpctl_json("services") if each["address"] in example.CLUSTER_IPS.values()]
    return bool(ports) and all(len(each["backends"]) > 1 for each in ports)


def _record_of(host: Host) -> HostRecord:
    environment = {}
    if isinstance(host, Node):  # without these, dpctl would take the machine's own folders for the node's
        folders = {"STATE": host.state_dir, "CNI_CONF": host.cni_conf_dir, "CNI_BIN": host.cni_bin_dir}
        environment = {f"DATAPLANE_{name}_DIR": str(folder) for name, folder in folders.items()}
    return HostRecord(str(host.namespace), list(host.addresses.values()), environment)


def _records_of(lab: Lab) -> dict[str, HostRecord]:
    hosts = {host.name: _record_of(host) for host in (*lab.nodes, *lab.pods, lab.outside)}
    hosts[lab.outside.name].addresses.extend(lab.internet.values())
    for host in hosts.values():
        host.environment[STATE_DIRS_VARIABLE] = os.pathsep.join(str(node.state_dir) for node in lab.nodes)
    return hosts


def _run_shop_for_viewers(lab: Lab, background: BackgroundLab, listener: socket.socket) -> None:
    """Deploy the shop for the first viewer, and make its traffic for as long as one stays connected."""
    shop = Shop(lab)
    while True:
        with listener.accept()[0] as viewer, suppress(OSError):
            try:
                if not shop.pods:
                    shop.deploy()
                    background.announce(_records_of(lab))
            except (DataplaneError, AssertionError) as error:
                viewer.sendall(str(error).encode())
                continue
            with shop.traffic():
                viewer.sendall(b"\n")
                viewer.recv(1)


def hold_cluster(background: BackgroundLab, agent_flags: list[str]) -> None:
    with Lab(agent_args=agent_flags, manifests_dir=background.manifests_dir) as lab:
        example.deploy(lab)
        for host in (*lab.pods, lab.outside):
            _serve_http(host)
        eventually(lambda: all(map(_serves_example, lab.nodes)))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(SHOP_SOCKET)
            listener.listen()
            background.announce(_records_of(lab))
            _run_shop_for_viewers(lab, background, listener)


if __name__ == "__main__":
    try:
        hold_cluster(BackgroundLab(Path(sys.argv[1])), sys.argv[2:])
    except DataplaneError as error:
        sys.exit(str(error))
