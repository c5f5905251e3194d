"""Agents on this machine, which the plugin asks in place of a cluster's."""

import socket
import struct
from collections.abc import Iterable
from pathlib import Path

from control.defaults import NODE_NAME_FILE
from control.dpctl import relay
from control.dpctl.client import Agent, Chunks, LocalAgent
from dataplane.errors import DataplaneError

_CREDENTIALS = struct.Struct("3i")  # process, user and group


class _RelayedLocalAgent(LocalAgent):
    """A local agent that also answers what `dpctl relay` would answer in its pod."""

    def send(self, request: bytes, timeout: float) -> Chunks:
        name = request.partition(b" ")[0]
        if name not in relay.OWN_QUERIES:
            yield from super().send(request, timeout)
        elif name == b"capture":
            yield from relay.answer(self.state_dir, request, may_capture=True)
        else:
            yield self._answer_on_its_node(request, timeout)

    def _answer_on_its_node(self, request: bytes, timeout: float) -> bytes:
        from dataplane.kernel import netns

        with self.connected(timeout) as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            with netns.entered(Path(f"/proc/{_CREDENTIALS.unpack(credentials)[0]}/ns/net")):
                return b"".join(relay.answer(self.state_dir, request, may_capture=False))


def local_agents(state_dirs: Iterable[Path], timeout: float) -> dict[str, Agent]:
    agents: dict[str, Agent] = {}
    for folder in dict.fromkeys(state_dirs):
        if (node := _node_of(folder)) in agents:
            raise DataplaneError(f"two of the state folders are of the node {node}")
        agents[node] = _RelayedLocalAgent(folder, timeout)
    return agents


def _node_of(state_dir: Path) -> str:
    """The name of the folder's node. If no agent has noted one, the folder's own name has to do."""
    try:
        return (state_dir / NODE_NAME_FILE).read_text(errors="replace")
    except OSError:
        return str(state_dir)
