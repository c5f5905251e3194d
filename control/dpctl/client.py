"""Sends queries to the agent's Unix socket."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from control.defaults import QUERY_SOCKET
from dataplane.errors import DataplaneError

_TIMEOUT = 60


def ask_agent(state_dir: Path, query: str, *, timeout: float = _TIMEOUT, **arguments: Any) -> Any:
    line = f"{query} {json.dumps(arguments)}" if arguments else query
    with _query(state_dir, line, timeout) as (result, _):
        return result


def stream_from_agent(state_dir: Path, query: str) -> Iterator[str]:
    """Yield the lines of a streamed answer. Raises DataplaneError if the agent ends it."""
    with _query(state_dir, query) as (_, lines):
        yield from (line[:-1].decode() for line in lines if line.endswith(b"\n"))
    raise DataplaneError("the agent has stopped")


@contextmanager
def _query(state_dir: Path, query: str, timeout: float = _TIMEOUT) -> Iterator[tuple[Any, BinaryIO]]:
    """Send a query, and give its result and the stream that follows the result."""
    path = state_dir / QUERY_SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(str(path))
            with suppress(BrokenPipeError):  # it has refused, and says why
                connection.sendall(f"{query}\n".encode())
            with connection.makefile("rb") as lines:
                answer = json.loads(lines.readline())
                if "error" in answer:
                    raise DataplaneError(answer["error"])
                yield answer["result"], lines
    except PermissionError:
        raise DataplaneError(f"only root may ask the agent at {path}: use sudo") from None
    except (FileNotFoundError, ConnectionRefusedError):
        raise DataplaneError(
            f"no agent answers at {path}. Start dataplane-agent or give its --state-dir; "
            "`dpctl lab up` makes a cluster to try"
        ) from None
    except (OSError, json.JSONDecodeError) as error:
        raise DataplaneError(f"the agent at {path} gave no answer: {error}") from None
