"""Implements `dpctl capture`, and the options and writing that the plugin's command shares."""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from control.dpctl.capture.pcap import FILE_HEADER, PacketReader
from control.dpctl.capture.request import MOST_PACKETS, MOST_SECONDS, CaptureRequest
from control.dpctl.new_files import created, default_name
from control.dpctl.output import all_of, counted, duration_text, until_reader_leaves, warn
from control.dpctl.parameters import PORT, Duration, Name
from dataplane.errors import DataplaneError

capture_options = all_of(
    click.argument("pod", type=Name(), metavar="NAMESPACE/POD"),
    click.option(
        "-w",
        "--write",
        "file",
        metavar="FILE",
        help="A new file, or - for standard output. By default, one named after the pod and the time.",
    ),
    click.option(
        "-c",
        "--count",
        type=click.IntRange(1, MOST_PACKETS),
        metavar="N",
        default=10_000,
        show_default=True,
        help="Stop after so many packets.",
    ),
    click.option("--duration", type=Duration(), default="60s", show_default=True, help="Stop after so long."),
    click.option("--port", type=PORT, metavar="PORT", help="Only TCP, UDP and SCTP from or to this port."),
)


@click.command(short_help="Capture a pod's packets.")
@capture_options
@click.pass_obj
def capture(state_dir: Path, /, **arguments: Any) -> None:
    """Capture what a pod of this node sends and receives, as a pcap for tcpdump or Wireshark.

    \b
    Examples:
      dpctl capture shop/cart-1 --port 5432 --duration 10s -w cart.pcap
      dpctl capture shop/cart-1 -w - | tcpdump -nr -
    """
    from control.dpctl.capture.tap import capture_packets

    write_capture(lambda request: capture_packets(state_dir, request), **arguments)


def write_capture(
    start: Callable[[CaptureRequest], Iterable[bytes]],
    pod: str,
    file: str | None,
    count: int,
    duration: float,
    port: int | None,
) -> None:
    """Write a capture, and keep what there is of it whatever ends it. `start` returns once it has begun."""
    if not re.fullmatch("[^/]+/[^/]+", pod):
        raise click.BadParameter(
            f"{pod!r} is not NAMESPACE/POD, such as shop/cart-1", param_hint="NAMESPACE/POD"
        )
    if duration > MOST_SECONDS:
        raise click.BadParameter(f"it is more than {duration_text(MOST_SECONDS)}", param_hint="--duration")
    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("`-w -` writes the packets to standard output: redirect that")
    name = file or default_name(re.sub(r"[^\w.-]", "_", pod)[:200], ".pcap")
    reader, failure = PacketReader(), None
    with until_reader_leaves(), created(name) as opened:
        chunks = start(CaptureRequest(pod, count, duration, port))
        opened.write(FILE_HEADER)
        opened.flush()
        warn(f"capturing in {pod} for {duration_text(duration)} or {count:,} packets; Ctrl-C stops it sooner")
        try:
            for packets in reader.whole_packets(chunks):
                opened.write(packets)
                opened.flush()
            failure = "the node ended it" if reader.missed is None else None
        except DataplaneError as error:
            failure = str(error)
        except KeyboardInterrupt:
            pass
    warn(f"wrote {counted(reader.count, 'packet').lower()}" + ("" if name == "-" else f" to {name}"))
    if reader.missed:
        warn(f"missed {counted(reader.missed, 'packet')}, which came too fast: narrow it with --port")
    if failure:
        raise DataplaneError(f"the capture broke off: {failure}")
