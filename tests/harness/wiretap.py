"""Listens on the lab's switch for pods' traffic that is not encrypted."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network

from dataplane.kernel import nlmsg

MARKER = b"a secret between pods"

_EVERY_PROTOCOL, _SOL_PACKET, _PACKET_STATISTICS = 3, 263, 6
_ADDRESSES = {b"\x08\x00": (26, 4), b"\x86\xdd": (22, 16)}  # by EtherType: the source's offset and size
_POD_RANGES = (ip_network("10.244.0.0/16"), ip_network("fd00:10:244::/48"))


@contextmanager
def wiretap(lab, senders=None):
    """Yield a list that gets the addresses of each frame with the marker or a pod's address in the clear.

    It is complete when the block has ended. What the host `outside` sends or is sent does not count, and with
    `senders`, only what those nodes send does.
    """
    outside = {*map(ip_address, (*lab.outside.addresses.values(), *lab.internet.values()))}
    ports = {node.name for node in senders or lab.nodes}
    found, done = [], threading.Event()

    def listen():
        while True:
            try:
                with lab.topology.switch.entered():  # the link's name is looked up in the caller's namespace
                    while True:
                        frame, (port, _, kind, *_) = tap.recvfrom(1 << 16)
                        if kind != socket.PACKET_OUTGOING and port in ports:
                            found.extend(_in_the_clear(frame, outside))
                        if done.is_set():
                            tap.setblocking(False)
            except (TimeoutError, BlockingIOError):
                if done.is_set():
                    return

    with lab.topology.switch.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) as tap:
        nlmsg.set_buffer_size(tap, 128 << 20)
        tap.settimeout(0.1)
        (listener := threading.Thread(target=listen, daemon=True)).start()
        try:
            yield found
        finally:
            done.set()
            listener.join()
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        assert not missed, "the wiretap missed frames"


def _in_the_clear(frame, outside):
    if layout := _ADDRESSES.get(frame[12:14]):
        start, size = layout
        with suppress(ValueError):  # a frame that a test has cut short
            ends = [ip_address(frame[offset : offset + size]) for offset in (start, start + size)]
            is_pods = MARKER in frame or any(end in pods for end in ends for pods in _POD_RANGES)
            if is_pods and outside.isdisjoint(ends):
                yield tuple(map(str, ends))
