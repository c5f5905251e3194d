"""Implements `dpctl relay`, which the plugin runs in each agent's pod to put queries to that agent.

The chart's admission policy lets a viewer run this command and no other, so it must offer nothing that
changes the node. It offers packets only with --capture, which takes another right.
"""

import io
import select
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import click
import msgspec

from control.dpctl.capture.request import CaptureRequest
from control.dpctl.client import Chunks, LocalAgent
from control.dpctl.frames import END_OF_ANSWER, frame
from dataplane.errors import DataplaneError

_AGENTS_QUERIES = (
    *(b"status", b"services", b"pods", b"nodes", b"policies", b"own-node", b"pod-node"),
    *(b"flows", b"active-flows", b"follow-flows", b"graph", b"trace", b"trace-source", b"trace-legs"),
    *(b"policy-impact", b"policy-facts", b"workloads", b"given-addresses"),
)
OWN_QUERIES = (b"doctor", b"dump", b"capture")
"""The queries that dpctl answers, and not the agent."""

_LONGEST_REQUEST = 1 << 16
_IDLE_SECONDS = 300
_STREAM_FOLLOWS = b'{"result":null}\n'


class _DoctorRequest(msgspec.Struct, forbid_unknown_fields=True):
    checks: list[str] = []
    peers: list[str] = []


@click.command(hidden=True)
@click.option("--capture", "may_capture", is_flag=True, help="Also capture packets.")
@click.pass_obj
def relay(state_dir: Path, may_capture: bool) -> None:
    """Answer the requests of `kubectl dataplane`, a line each, until an empty one or the end of the input.

    \b
    Example:
      echo status | dpctl relay | xxd
    """
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    with suppress(BrokenPipeError):
        # The plugin sends a request only once it has the last answer, so none waits unseen in the buffer.
        while _has_input(_IDLE_SECONDS) and (request := requests.readline(_LONGEST_REQUEST)).strip():
            with closing(answer(state_dir, request, may_capture=may_capture)) as chunks:
                for chunk in chunks:
                    answers.write(frame(chunk))
                    answers.flush()
                    if _has_input(0):  # the plugin has left, which a runtime does not show in any other way
                        return
            answers.write(END_OF_ANSWER)
            answers.flush()


def answer(state_dir: Path, request: bytes, *, may_capture: bool) -> Chunks:
    """Answer as an agent does. A failure after the first bytes only ends the answer."""
    has_begun = False
    try:
        for chunk in _answer(state_dir, request, may_capture):
            has_begun = True
            yield chunk
    except click.UsageError as error:
        yield msgspec.json.encode({"error": error.format_message(), "is_misuse": True}) + b"\n"
    except (DataplaneError, msgspec.DecodeError, UnicodeError) as error:
        if not has_begun:
            yield msgspec.json.encode({"error": str(error)}) + b"\n"


def _answer(state_dir: Path, request: bytes, may_capture: bool) -> Iterator[bytes]:
    name, _, arguments = request.strip().partition(b" ")
    if name in _AGENTS_QUERIES:
        agent = LocalAgent(state_dir)
        yield from agent.send(request, agent.timeout)
    elif name == b"doctor":
        from control.dpctl.doctor.commands import examine

        asked = msgspec.json.decode(arguments, type=_DoctorRequest)
        yield msgspec.json.encode({"result": examine(state_dir, asked.checks, asked.peers)})
    elif name == b"dump":
        from control.dpctl.doctor.archive import write_archive
        from control.dpctl.doctor.context import connect

        write_archive(archive := io.BytesIO(), connect(state_dir))
        yield _STREAM_FOLLOWS + archive.getvalue()
    elif name == b"capture" and may_capture:
        from control.dpctl.capture.tap import capture_packets

        packets = capture_packets(state_dir, msgspec.json.decode(arguments, type=CaptureRequest))
        yield _STREAM_FOLLOWS
        yield from packets
    else:
        raise DataplaneError(f"the agent's dpctl does not relay the query {name[:40].decode()!r}")


def _has_input(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])
