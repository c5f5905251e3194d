"""Sends queries to an agent. control/agent/api/server.py has the protocol."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click
import msgspec

from control.defaults import QUERY_SOCKET
from dataplane.errors import DataplaneError
from dataplane.problems import printable

_TIMEOUT = 60
_CHUNK_BYTES = 1 << 18

Chunks = Generator[bytes, None, None]


class _Head(msgspec.Struct):
    """The JSON document with which an answer begins."""

    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    is_misuse: bool = False  # the error is in the command line, and not in the node


class Agent(ABC):
    """One node's agent, however it is reached. Any thread may ask it. Failures raise DataplaneError."""

    def __init__(self, timeout: float = _TIMEOUT) -> None:
        self.timeout = timeout

    @abstractmethod
    def send(self, request: bytes, timeout: float) -> Chunks:
        """Send a request line, and yield the answer's bytes. No wait for more of them exceeds `timeout`."""

    def ask(self, query: str, kind: Any = Any, /, *, timeout: float = 0, **arguments: Any) -> Any:
        """Give a query's result, decoded as `kind`."""
        return _result_of(b"".join(self._send(query, arguments, timeout)), kind)

    def stream(self, query: str, /, *, timeout: float = 0, **arguments: Any) -> Chunks:
        """Yield the bytes that follow a query's result."""
        with closing(self._send(query, arguments, timeout)) as chunks:
            head = b""
            for chunk in chunks:
                head += chunk
                if b"\n" in chunk:
                    break
            head, _, rest = head.partition(b"\n")
            _result_of(head, Any)
            yield from chain([rest], chunks)

    def lines(self, query: str, /, **arguments: Any) -> Iterator[str]:
        """Yield the lines of a streamed answer. Raises DataplaneError if the agent ends it."""
        unfinished = b""
        for chunk in self.stream(query, **arguments):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            yield from (line.decode() for line in lines)
        raise DataplaneError("the agent has stopped")

    def _send(self, query: str, arguments: dict[str, Any], timeout: float) -> Chunks:
        return self.send(
            b"%s %s\n" % (query.encode(), msgspec.json.encode(arguments)), timeout or self.timeout
        )


class LocalAgent(Agent):
    """An agent on this machine, which is reached by the socket in its state folder."""

    def __init__(self, state_dir: Path, timeout: float = _TIMEOUT) -> None:
        super().__init__(timeout)
        self.state_dir, self._path = state_dir, state_dir / QUERY_SOCKET

    def send(self, request: bytes, timeout: float) -> Chunks:
        with self.connected(timeout) as connection:
            with suppress(BrokenPipeError):  # it has refused, and says why
                connection.sendall(request)
            yield connection.recv(_CHUNK_BYTES)
            with suppress(ConnectionResetError):  # it has refused without reading all of the request
                while chunk := connection.recv(_CHUNK_BYTES):
                    yield chunk

    @contextmanager
    def connected(self, timeout: float) -> Iterator[socket.socket]:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(timeout)
                connection.connect(str(self._path))
                yield connection
        except PermissionError:
            raise DataplaneError(f"only root may ask the agent at {self._path}: use sudo") from None
        except (FileNotFoundError, ConnectionRefusedError):
            raise DataplaneError(
                f"no agent answers at {self._path}. Start dataplane-agent or give its --state-dir; "
                "`dpctl lab up` makes a cluster to try"
            ) from None
        except OSError as error:
            raise DataplaneError(f"the agent at {self._path} gave no answer: {error}") from None


def ask_agent(state_dir: Path, query: str, *, timeout: float = _TIMEOUT, **arguments: Any) -> Any:
    return LocalAgent(state_dir, timeout).ask(query, **arguments)


def _result_of(answer: bytes, kind: Any) -> Any:
    try:
        head = msgspec.json.decode(answer, type=_Head)
        if head.error is not None:
            raise click.UsageError(printable(head.error)) if head.is_misuse else DataplaneError(head.error)
        return msgspec.json.decode(head.result, type=kind)
    except msgspec.ValidationError as error:
        raise DataplaneError(f"the agent is of another release, and its answer differs: {error}") from None
    except msgspec.DecodeError as error:
        raise DataplaneError(f"the agent gave no answer: {error}") from None
