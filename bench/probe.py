"""Waiting until a node's own packets to the probed Service reach a given backend."""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.objects import Manifest
from tests.harness.lab import crowd
from tests.harness.lab.crowd import PORT

_LONGEST_WAIT_SECONDS = 300
_FINEST_STEP_SECONDS = 0.0005
_PRECISION = 0.005  # of the time waited, so that probing takes little from what is measured


class ProbedBackend(NamedTuple):
    """A UDP socket that plays a backend, with the Service and the slice that lead to it."""

    sink: socket.socket
    service: Manifest
    endpoint_slice: Manifest

    def await_traffic(self, node: Node) -> None:
        """Send probes from `node`, each on a new flow, until one arrives here."""
        while select.select([self.sink], [], [], 0)[0]:
            self.sink.recv(1)
        began = time.monotonic()
        with node.entered():
            while (waited := time.monotonic() - began) < _LONGEST_WAIT_SECONDS:
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
                    client.sendto(b"?", (crowd.PROBED_ADDRESS, PORT))
                if select.select([self.sink], [], [], max(_FINEST_STEP_SECONDS, waited * _PRECISION))[0]:
                    return
                if node.agent and node.agent.poll() is not None:
                    break
        raise LabError(f"no traffic from {node.name} after {waited:.0f} s\n{node.agent_log()}")


@contextmanager
def two_backends(lab: Lab) -> Iterator[list[ProbedBackend]]:
    """Yield two backends. Both are ports of the host `outside`, so a node needs no pod to reach them."""
    address = lab.outside.address(4)
    with lab.outside.socket(4, socket.SOCK_DGRAM) as one, lab.outside.socket(4, socket.SOCK_DGRAM) as other:
        for sink in (one, other):
            sink.bind((address, 0))
        yield [ProbedBackend(sink, *crowd.probed(address, sink.getsockname()[1])) for sink in (one, other)]
