"""Reads a pod's packets at its own end of the link.

The node's end would miss what the pod receives: the programs redirect that straight into the pod.
"""

import ctypes
import errno
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from control.dpctl.capture.pcap import PACKET_HEADER, SNAPSHOT_LENGTH, end_mark
from control.dpctl.capture.request import CaptureRequest
from control.dpctl.client import ask_agent
from dataplane.errors import DataplaneError, require_root
from dataplane.kernel import netns

_ALL_PROTOCOLS = 3  # ETH_P_ALL
_SO_ATTACH_FILTER, _SO_TIMESTAMP, _SO_RCVBUFFORCE = 26, 29, 33
_SOL_PACKET, _PACKET_STATISTICS = 263, 6
_TIME = struct.Struct("ll")
_BUFFER_BYTES, _BATCH_BYTES = 8 << 20, 1 << 18
_FLUSH_SECONDS = 0.2


def capture_packets(state_dir: Path, request: CaptureRequest) -> Iterator[bytes]:
    """Start capturing, and give the stream: pcap's packets, and an end mark. It never pauses for long."""
    require_root("capture packets")
    where = ask_agent(state_dir, "pod-interface", pod=request.pod)
    try:
        with netns.entered(Path(where["netns"])):
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)  # which gets nothing until it is bound
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        tap.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        if request.port:
            _attach(tap, port_filter(request.port))
        tap.bind((where["interface"], _ALL_PROTOCOLS))
    except OSError as error:
        raise DataplaneError(f"cannot capture in the pod {request.pod}: {error.strerror}") from None
    return _packets(tap, request)


def _packets(tap: socket.socket, request: CaptureRequest) -> Iterator[bytes]:
    buffer, left, deadline = bytearray(SNAPSHOT_LENGTH), request.count, time.monotonic() + request.seconds
    with tap:
        while left and time.monotonic() < deadline:
            batch, due = bytearray(), min(deadline, time.monotonic() + _FLUSH_SECONDS)
            while left and len(batch) < _BATCH_BYTES and (wait := due - time.monotonic()) > 0:
                tap.settimeout(wait)
                try:
                    length, control, _, _ = tap.recvmsg_into(
                        [buffer], socket.CMSG_SPACE(_TIME.size), socket.MSG_TRUNC
                    )
                except TimeoutError:
                    break
                except OSError as error:
                    if error.errno != errno.ENETDOWN:
                        raise
                    left = 0  # the pod has gone
                    break
                kept = min(length, SNAPSHOT_LENGTH)
                batch += PACKET_HEADER.pack(*_TIME.unpack(control[0][2]), kept, length) + buffer[:kept]
                left -= 1
            yield bytes(batch)
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        yield end_mark(missed)


def port_filter(port: int) -> list[tuple[int, int, int, int]]:
    """Classic BPF that keeps TCP, UDP and SCTP from or to a port. It keeps no later fragment."""
    load_half, load_byte, load_half_at_x, load_ipv4_length, set_x = 0x28, 0x30, 0x48, 0xB1, 0x01
    if_equal, if_any_bit, give = 0x15, 0x45, 0x06
    ethernet, ipv6_header = 14, 40
    # Each is a label, an operation, its operand, and where to go if it holds and if not.
    program: list[tuple[str, int, int, str, str]] = [
        ("", load_half, 12, "", ""),
        ("", if_equal, 0x86DD, "", "ipv4"),
        ("", set_x, ipv6_header, "", ""),
        ("", load_byte, ethernet + 6, "", ""),
        ("", if_equal, 0, "protocol", "protocol"),
        ("ipv4", if_equal, 0x0800, "", "skip"),
        ("", load_half, ethernet + 6, "", ""),
        ("", if_any_bit, 0x1FFF, "skip", ""),
        ("", load_ipv4_length, ethernet, "", ""),
        ("", load_byte, ethernet + 9, "", ""),
        ("protocol", if_equal, socket.IPPROTO_TCP, "ports", ""),
        ("", if_equal, socket.IPPROTO_UDP, "ports", ""),
        ("", if_equal, socket.IPPROTO_SCTP, "ports", "skip"),
        ("ports", load_half_at_x, ethernet, "", ""),
        ("", if_equal, port, "keep", ""),
        ("", load_half_at_x, ethernet + 2, "", ""),
        ("", if_equal, port, "keep", "skip"),
        ("keep", give, 0xFFFFFFFF, "", ""),
        ("skip", give, 0, "", ""),
    ]
    places = {label: place for place, (label, *_) in enumerate(program) if label}
    return [
        (code, places.get(if_so, after) - after, places.get(if_not, after) - after, operand)
        for after, (_, code, operand, if_so, if_not) in enumerate(program, 1)
    ]


def _attach(tap: socket.socket, program: list[tuple[int, int, int, int]]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    tap.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code))
    )
