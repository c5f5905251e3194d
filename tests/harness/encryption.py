"""Clusters that encrypt, and traffic that carries the wiretap's marker."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import msgspec
import yaml

from control.lab.traffic import Connection, ask, eventually
from control.model.nodes import annotations_for
from dataplane.addresses import parse_address
from dataplane.errors import DataplaneError
from dataplane.state import WireGuardKey
from tests.harness.node_contents import link_names, tables
from tests.harness.vm.guest import READY_SECONDS, copy_logs_to_console
from tests.harness.vm.values import PATIENCE
from tests.harness.wiretap import MARKER
from tests.harness.world import PORT, SERVICE_PORT, World, query


class EncryptedWorld(World):
    """A world on manifest files, whose agents encrypt."""

    def start(self):
        start_encrypted(self.lab)


def start_encrypted(lab) -> None:
    copy_logs_to_console(lab)
    with repeating(lambda: copy_keys(lab)):
        lab.start_agents(READY_SECONDS)
        wait_until_encrypted(lab.nodes)


def copy_keys(lab):
    """Copy each running agent's key into its Node's manifest, if there is one, as an operator would."""
    for node in lab.nodes:
        with suppress(DataplaneError, FileNotFoundError):  # the agent is not running, or the Node is deleted
            status = query(node, "status")
            if not status["podCIDRs"]:
                continue
            found, manifest = status["encryption"], node.manifest()
            key = found["publicKey"] and WireGuardKey(
                found["publicKey"], found["port"], found["mode"] == "require"
            )
            if key:
                manifest["metadata"]["annotations"] = msgspec.to_builtins(annotations_for(key))
            if manifest != stored_node(lab, node):
                lab.apply(manifest)


def stored_node(lab, node):
    if hasattr(lab, "control_plane"):
        return lab.control_plane.get(node.manifest())
    return yaml.safe_load((lab.manifests_dir / f"node_{node.name}.yaml").read_text())


def seen_by(node):
    """The state of encryption with each other node, and the paths to its pods."""
    return {
        each["name"]: (each["encryption"], {route["path"] for route in each["routes"]})
        for each in query(node, "nodes")
        if each["name"] != node.name
    }


def wait_until_encrypted(nodes):
    def check():
        for node in nodes:
            found = seen_by(node)
            for peer in set(nodes) - {node}:
                assert found.get(peer.name) == ("encrypted", {"wireguard"}), (node.name, found)
        return True

    eventually(check, 2 * PATIENCE)


def public_key(node):
    return query(node, "status")["encryption"]["publicKey"]


def paths_between_nodes(world, here, there):
    """Each kind of traffic from the node of the pod `here` that has a pod at one end, as far as `there`."""
    service = world.service(there)
    return [
        path
        for family in world.families
        for path in (
            (here, there.address(family), PORT),
            (here, service.ips[family], SERVICE_PORT),
            (here, there.node.address(family), PORT),
            (here.node, there.address(family), PORT),
            (here.node, service.ips[family], SERVICE_PORT),
            (world.outside, here.node.address(family), service.node_port),
        )
    ]


def check_paths(paths) -> None:
    """Send the marker along each path, once it works."""
    for path in paths:
        for protocol in ("tcp", "udp"):
            answer = eventually(lambda: ask(*path, protocol, MARKER, timeout=5), PATIENCE)  # noqa: B023
            assert answer.payload == MARKER


def send_marker(paths):
    """Send the marker along each path, and wait for no answer."""
    for client, address, port in paths:
        with client.socket(parse_address(address).version, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.sendto(MARKER, (address, port))


@contextmanager
def repeating(action, pause=3):
    """Call `action` again and again from another thread, and once more at the end. Its failure is raised.

    The pause leaves an emulated agent time to start.
    """
    done = threading.Event()

    def repeat():
        while not done.wait(pause):
            action()

    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeated.result()
    action()


@contextmanager
def open_connections(paths):
    """Keep a TCP connection on each path busy with the marker. Fails if one breaks or changes its source."""
    with ExitStack() as stack:
        connections = {path: stack.enter_context(Connection(*path, timeout=3 * PATIENCE)) for path in paths}
        first = {path: connection.ask(MARKER) for path, connection in connections.items()}

        def exchange():
            for path, connection in connections.items():
                try:
                    assert connection.ask(MARKER) == first[path], path
                except OSError as error:
                    raise AssertionError(f"{path}: {error!r}") from None

        with repeating(exchange):
            yield


def leftovers(node):
    """The kinds of thing that encryption has on a node."""
    rules, routes = (
        node.run("ip", "-4", *each) + node.run("ip", "-6", *each)
        for each in (["rule"], ["route", "show", "table", "all"])
    )
    found = {
        "link": "dpwg" in link_names(node),
        "rules": "lookup 217" in rules or "lookup 218" in rules,
        "routes": "table 217" in routes or "table 218" in routes,
        "table": "table inet dataplane_encryption" in tables(node),
        "rp_filter": node.run("cat", "/proc/sys/net/ipv4/conf/eth0/rp_filter").strip() == "2",
    }
    return [kind for kind, is_there in found.items() if is_there]
