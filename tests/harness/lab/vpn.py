"""A VPN between two hosts: a tun link on each, and a thread that carries packets between them."""

import fcntl
import os
import select
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from control.lab.host import Host

MTU = 1420  # WireGuard's

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Vpn:
    """A tunnel between two hosts. Its links are up, have no address, and go with `close`.

    Like WireGuard's, they pass only packets whose source address `carries` allows.
    """

    def __init__(
        self,
        one: Host,
        its_link: str,
        other: Host,
        others_link: str,
        carries: Callable[[str], bool] | None = None,
    ) -> None:
        self._carries = carries
        self._ends = (open_tun(one, its_link), open_tun(other, others_link))
        for host, link in ((one, its_link), (other, others_link)):
            host.ip([f"link set {link} mtu {MTU} txqueuelen 5000 up"])
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        for descriptor in (*self._ends, self._stop):
            os.close(descriptor)

    def _carry(self) -> None:
        far_end = dict([self._ends, self._ends[::-1]])
        waiting = select.poll()
        for descriptor in (*self._ends, self._stop):
            waiting.register(descriptor, select.POLLIN)
        while True:
            for descriptor, events in waiting.poll():
                if descriptor == self._stop or events & select.POLLERR:  # its link was deleted
                    return
                with suppress(OSError):  # a link that is down takes nothing
                    packet = os.read(descriptor, 1 << 16)
                    if not self._carries or self._carries(_source_of(packet)):
                        os.write(far_end[descriptor], packet)


def _source_of(packet: bytes) -> str:
    return str(ip_address(packet[12:16] if packet[0] >> 4 == 4 else packet[8:24]))


def open_tun(host: Host, name: str) -> int:
    """Make a tun link, which is down and goes when the returned descriptor is closed."""
    with host.entered():
        descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return descriptor
