"""A real CoreDNS on a lab host."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import dns.message

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host, LabError
from control.lab.pod import Pod
from control.lab.traffic import Connection, eventually
from tests.harness.lab import binaries

CLUSTER_DNS = {4: "10.96.0.10", 6: "fd00:10:96::10"}
PORT = 53


@contextmanager
def coredns(
    lab: Lab, host: Host, corefile: str, files: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run CoreDNS on a host. `corefile` may name `files`, such as zones."""
    program = binaries.find("coredns")
    if program is None:
        raise LabError(
            "CoreDNS is not installed: put `coredns` on PATH, or install micromamba and run `make test`"
        )
    folder = lab.topology.directory / f"coredns-{host.name}"
    folder.mkdir(exist_ok=True)
    for name, text in {**files, "Corefile": corefile}.items():
        (folder / name).write_text(text)
    with host.entered(), (folder / "log").open("wb") as log:
        server = subprocess.Popen([program], cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        eventually(lambda: exchange(host, "127.0.0.1", dns.message.make_query("ready.", "A").to_wire()), 60)
        yield server
    finally:
        server.kill()
        server.wait()


def publish_as_cluster_dns(lab: Lab, server: Pod) -> None:
    addresses = [CLUSTER_DNS[family] for family in lab.families]
    lab.apply(objects.service("kube-dns", addresses, [PORT], namespace="kube-system"))
    for family in lab.families:
        endpoint = objects.endpoint(server.address(family), server.node.name)
        lab.apply(objects.endpoint_slice("kube-dns", family, [endpoint], [PORT], namespace="kube-system"))


def exchange(client: Host, server: str, query: bytes, timeout: float = 2.0) -> bytes:
    with Connection(client, server, PORT, "udp", timeout=timeout) as connection:
        connection.socket.send(query)
        return connection.socket.recv(65535)
