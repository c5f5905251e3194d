"""Limiting the rate at which a link sends, with a token bucket (TBF) as its root qdisc.

It speaks netlink itself, since pyroute2's TBF message holds neither a rate above 34 Gbit/s nor a burst of
more than 4 seconds.
"""

import struct
from typing import Annotated

import msgspec
from pyroute2.netlink import NLM_F_CREATE, NLM_F_REPLACE
from pyroute2.netlink.rtnl import RTM_GETQDISC, RTM_NEWQDISC, TC_H_ROOT

from dataplane.kernel.nlmsg import attributes, dump, explained, pack_attribute, pack_integer, text
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import ROUTE_PROTOCOL

_HANDLE = ROUTE_PROTOCOL << 16
_TCMSG = struct.Struct("=4xiII4x")  # index, handle, parent
_TBF_PARMS = struct.Struct("=xB6xI12xII4x")  # link layer, rate, queue size, the burst in ticks
_TICK_SECONDS = 64e-9
_TCA_KIND, _TCA_OPTIONS = 1, 2
_TCA_TBF_PARMS, _TCA_TBF_RATE64, _TCA_TBF_BURST = 1, 4, 6
_U32_MAX = 2**32 - 1
_ETHERNET_HEADER = 14
_LINK_LAYER_ETHERNET = 1  # with a link layer named, the kernel needs no rate table

_DEFAULT_BURST_SECONDS = 0.05
_SHORTEST_BURST_SECONDS = 0.002  # with less, a late timer costs throughput
_QUEUE_SECONDS = 0.05
_SUPER_PACKET_BYTES = 80_000  # 64 KiB of offloaded data, with the headers of all its segments


class RateLimit(msgspec.Struct, frozen=True):
    """A bandwidth limit, in bits a second and bits, Ethernet headers included.

    Without a `burst`, one is chosen to suit the rate.
    """

    rate: Annotated[int, msgspec.Meta(ge=8)]
    burst: Annotated[int, msgspec.Meta(gt=0)] | None = None

    @property
    def bytes_per_second(self) -> int:
        return self.rate // 8


def put_limit(writer: Writer, index: int, limit: RateLimit, mtu: int) -> None:
    """Limit what a link sends. The qdisc replaces any other root qdisc, and leaves clsact alone."""
    rate = limit.bytes_per_second
    wanted = limit.burst // 8 if limit.burst else rate * _DEFAULT_BURST_SECONDS
    # TBF cuts up a super-packet that exceeds the burst, but drops a plain frame that does.
    burst = max(wanted, rate * _SHORTEST_BURST_SECONDS, 2 * (mtu + _ETHERNET_HEADER))
    queue = rate * _QUEUE_SECONDS + _SUPER_PACKET_BYTES
    options = (
        pack_attribute(_TCA_TBF_PARMS, _TBF_PARMS.pack(_LINK_LAYER_ETHERNET, _u32(rate), _u32(queue), 0))
        + pack_attribute(_TCA_TBF_RATE64, struct.pack("=Q", rate))
        + pack_integer(_TCA_TBF_BURST, _u32(burst))
    )
    body = _TCMSG.pack(index, _HANDLE, TC_H_ROOT)
    body += pack_attribute(_TCA_KIND, b"tbf\0") + pack_attribute(_TCA_OPTIONS, options)
    with explained("limit the pod's bandwidth with a tbf qdisc"):
        writer.request(RTM_NEWQDISC, NLM_F_CREATE | NLM_F_REPLACE, body)


def read_limits() -> dict[int, RateLimit]:
    """The limits that `put_limit` has set in this thread's namespace, by link index."""
    limits = {}
    for (index, *_), found in dump(RTM_GETQDISC, _TCMSG, lambda header: header[1:] == (_HANDLE, TC_H_ROOT)):
        if text(found[_TCA_KIND]) == "tbf":
            options = attributes(found[_TCA_OPTIONS])
            _, rate, _, ticks = _TBF_PARMS.unpack_from(options[_TCA_TBF_PARMS])
            if _TCA_TBF_RATE64 in options:
                (rate,) = struct.unpack("=Q", options[_TCA_TBF_RATE64])
            limits[index] = RateLimit(8 * rate, 8 * round(rate * ticks * _TICK_SECONDS) or None)
    return limits


def _u32(number: float) -> int:
    return min(int(number), _U32_MAX)
