"""The agents of a cluster, each reached by running `dpctl relay` in its pod."""

import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import msgspec
import websocket

from control.dpctl.client import Agent, Chunks
from control.dpctl.frames import chunks_of_answer
from control.dpctl.plugin.agents import AbsentAgent
from control.dpctl.plugin.api_server import ApiServer
from dataplane.errors import DataplaneError
from dataplane.problems import one_line

_SELECTOR, _CONTAINER = "app.kubernetes.io/name=dataplane-agent", "agent"
_STDIN, _STDOUT, _STDERR, _EXIT = b"\0", b"\1", b"\2", b"\3"
_LISTING_SECONDS, _ENDING_SECONDS = 5, 1
# A relay stays for the next request, which spares the node a process.
_MOST_IDLE_RELAYS, _IDLE_SECONDS = 512, 60


class _RelayEndedError(DataplaneError):
    """The command or the connection to it ended before the answer did."""


class _Relay:
    """One run of `dpctl relay`, which answers a request at a time."""

    def __init__(self, channels: websocket.WebSocket) -> None:
        self._channels, self._received, self._complaint = channels, bytearray(), b""
        self.last_used = 0.0

    def exchange(self, request: bytes, timeout: float) -> Chunks:
        try:
            self._channels.send_binary(_STDIN + request)
            yield from chunks_of_answer(lambda count: self._read(count, timeout))
        except (websocket.WebSocketTimeoutException, TimeoutError):
            raise DataplaneError(f"it said nothing for {timeout:g} s") from None
        except (websocket.WebSocketException, OSError, zlib.error):
            raise _RelayEndedError(self._why_it_ended()) from None
        self.last_used = time.monotonic()

    def dismiss(self) -> None:
        """Have the command end by itself. The kubelet logs an error for one that is cut off."""
        with suppress(websocket.WebSocketException, OSError):
            self._channels.send_binary(_STDIN + b"\n")

    def close(self, patience: float = 0) -> None:
        """Close the connection, after waiting this long for the other side to do so."""
        with suppress(websocket.WebSocketException, OSError):
            if patience > 0:
                self._read(1, patience)
        self._channels.close(timeout=0)

    def _read(self, count: int, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        while len(self._received) < count:
            self._channels.settimeout(max(deadline - time.monotonic(), 0.001))
            kind, message = self._channels.recv_data(control_frame=True)
            channel, data = message[:1], message[1:]
            if kind == websocket.ABNF.OPCODE_CLOSE:
                raise websocket.WebSocketConnectionClosedException
            if kind == websocket.ABNF.OPCODE_BINARY and channel == _STDOUT:
                self._received += data
                deadline = time.monotonic() + timeout
            elif kind == websocket.ABNF.OPCODE_BINARY and channel == _STDERR:
                self._complaint = (self._complaint + data)[-1000:]
            elif kind == websocket.ABNF.OPCODE_BINARY and channel == _EXIT and data and not self._complaint:
                with suppress(msgspec.DecodeError):
                    self._complaint = str(msgspec.json.decode(data, type=dict).get("message", "")).encode()
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken

    def _why_it_ended(self) -> str:
        last_line = self._complaint.decode(errors="replace").strip().rpartition("\n")[2]
        if "No such command" in last_line:
            return "its agent is older than this plugin: upgrade it"
        return one_line(last_line) or "the connection to its pod broke"


class _IdleRelays:
    """The relays that wait for another request, by pod."""

    def __init__(self) -> None:
        self._relays: dict[str, _Relay] = {}
        self._lock = threading.Lock()

    def take(self, pod: str) -> _Relay | None:
        with self._lock:
            stale = [
                name
                for name, each in self._relays.items()
                if time.monotonic() - each.last_used > _IDLE_SECONDS
            ]
            ending, relay = list(map(self._relays.pop, stale)), self._relays.pop(pod, None)
        _end(ending)
        return relay

    def keep(self, pod: str, relay: _Relay) -> None:
        with self._lock:
            is_kept = len(self._relays) < _MOST_IDLE_RELAYS and self._relays.setdefault(pod, relay) is relay
        _end([] if is_kept else [relay])

    def end_all(self) -> None:
        with self._lock:
            ending, self._relays = list(self._relays.values()), {}
        _end(ending)


def _end(relays: list[_Relay]) -> None:
    for relay in relays:
        relay.dismiss()
    deadline = time.monotonic() + _ENDING_SECONDS
    for relay in relays:
        relay.close(deadline - time.monotonic())


class _AgentPod(Agent):
    def __init__(
        self, server: ApiServer, namespace: str, pod: str, idle: _IdleRelays, timeout: float
    ) -> None:
        super().__init__(timeout)
        self._server, self._namespace, self._pod, self._idle = server, namespace, pod, idle

    def send(self, request: bytes, timeout: float) -> Chunks:
        captures = request.startswith(b"capture ")
        if not captures and (idle := self._idle.take(self._pod)):
            chunks = self._exchange(idle, request, timeout)
            try:
                first = next(chunks, b"")
            except _RelayEndedError:
                pass  # a proxy on the way may cut an idle connection, and every query can be repeated
            else:
                with closing(chunks):
                    yield first
                    yield from chunks
                return
        command = ("dpctl", "relay", *(["--capture"] if captures else []))
        relay = _Relay(self._server.execute(self._namespace, self._pod, _CONTAINER, command))
        yield from self._exchange(relay, request, timeout)

    def _exchange(self, relay: _Relay, request: bytes, timeout: float) -> Chunks:
        try:
            yield from relay.exchange(request, timeout)
        except BaseException:
            relay.close()
            raise
        self._idle.keep(self._pod, relay)


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    deletion_timestamp: str | None = None


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str | None = None


class _ContainerStatus(msgspec.Struct):
    name: str
    ready: bool = False
    state: dict[str, Any] = {}


class _Status(msgspec.Struct, rename="camel"):
    phase: str = "Unknown"
    container_statuses: list[_ContainerStatus] = []


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status

    @property
    def container(self) -> _ContainerStatus:
        named = (each for each in self.status.container_statuses if each.name == _CONTAINER)
        return next(named, _ContainerStatus(_CONTAINER))

    def fitness(self) -> tuple[bool, ...]:
        """Ranks the two pods that a node has during a roll. Either reaches the agent that is in charge."""
        return "running" in self.container.state, not self.metadata.deletion_timestamp, self.container.ready


class _PodList(msgspec.Struct):
    items: list[_Pod] | None = None


class AgentPods:
    """Finds the agents' pods. It looks in one namespace, since anyone may give a pod their label."""

    def __init__(self, server: ApiServer, namespace: str, timeout: float) -> None:
        self._server, self._namespace, self._timeout = server, namespace, timeout
        self._idle, self._lock = _IdleRelays(), threading.Lock()
        self._found: dict[str, Agent] = {}
        self._expires = 0.0

    def discover(self) -> Mapping[str, Agent]:
        with self._lock:
            if time.monotonic() >= self._expires:
                self._found, self._expires = self._list(), time.monotonic() + _LISTING_SECONDS
            return self._found

    def close(self) -> None:
        self._idle.end_all()

    def _list(self) -> dict[str, Agent]:
        try:
            pods = msgspec.json.decode(
                self._server.list_pods(self._namespace, _SELECTOR), type=_PodList
            ).items
        except msgspec.DecodeError as error:
            raise DataplaneError(f"the API server's list of pods cannot be read: {error}") from None
        fittest = {
            pod.spec.node_name: pod for pod in sorted(pods or (), key=_Pod.fitness) if pod.spec.node_name
        }
        if not fittest:
            raise DataplaneError(
                f"no pod of dataplane-agent is on a node in the namespace {self._namespace}; "
                "if it is installed in another, give --agent-namespace"
            )
        return {node: self._agent_in(pod) for node, pod in fittest.items()}

    def _agent_in(self, pod: _Pod) -> Agent:
        if "running" in pod.container.state:
            return _AgentPod(self._server, self._namespace, pod.metadata.name, self._idle, self._timeout)
        reasons = (details.get("reason") for details in pod.container.state.values())
        return AbsentAgent(
            f"its agent's pod is not running ({next(filter(None, reasons), pod.status.phase)})"
        )
