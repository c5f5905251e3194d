"""Limiting the rate at which a link sends, with a token bucket (TBF) as its root qdisc."""

import struct
from typing import Annotated

import msgspec
from pyroute2 import IPRoute
from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, nla, nlmsg
from pyroute2.netlink.rtnl import RTM_GETQDISC, RTM_NEWQDISC, TC_H_ROOT
from pyroute2.netlink.rtnl.tcmsg import sched_tbf, tcmsg

from dataplane.kernel.nlmsg import attributes, dump, explained, text
from dataplane.kernel.tags import ROUTE_PROTOCOL

_HANDLE = ROUTE_PROTOCOL << 16
_TCMSG = struct.Struct("=4xiII4x")  # index, handle, parent
_TBF_PARMS = struct.Struct("=8xI16xI")  # rate, and the burst as the time that it takes
_TICK_SECONDS = 64e-9
_TCA_KIND, _TCA_OPTIONS = 1, 2
_TCA_TBF_PARMS, _TCA_TBF_RATE64, _TCA_TBF_BURST = 1, 4, 6
_U32_MAX = 2**32 - 1
_ETHERNET_HEADER = 14
_LINK_LAYER_ETHERNET = 1  # spares us the rate table

_DEFAULT_BURST_SECONDS = 0.05
_SHORTEST_BURST_SECONDS = 0.002  # with less, a late timer costs throughput
_QUEUE_SECONDS = 0.05
_SUPER_PACKET_BYTES = 80_000  # 64 KiB of offloaded data, with the headers of all its segments


class RateLimit(msgspec.Struct, frozen=True):
    """In bits a second and bits, Ethernet headers included. Without a `burst`, one is chosen to suit."""

    rate: Annotated[int, msgspec.Meta(ge=8)]
    burst: Annotated[int, msgspec.Meta(gt=0)] | None = None

    @property
    def bytes_per_second(self) -> int:
        return self.rate // 8


class _TokenBucket(nlmsg):  # type: ignore[misc]
    """pyroute2's own message holds neither a rate above 34 Gbit/s nor a burst of more than 4 seconds."""

    fields = tcmsg.fields
    nla_map = ((_TCA_KIND, "TCA_KIND", "asciiz"), (_TCA_OPTIONS, "TCA_OPTIONS", "options"))

    class options(nla):  # type: ignore[misc]
        nla_map = (
            (_TCA_TBF_PARMS, "TCA_TBF_PARMS", "parms"),
            (_TCA_TBF_RATE64, "TCA_TBF_RATE64", "uint64"),
            (_TCA_TBF_BURST, "TCA_TBF_BURST", "uint32"),
        )

        class parms(nla):  # type: ignore[misc]
            fields = sched_tbf.options.tbf_parms.fields


def put_limit(netlink: IPRoute, index: int, limit: RateLimit, mtu: int) -> None:
    """It takes the place of any other root qdisc, and leaves clsact alone."""
    rate = limit.bytes_per_second
    wanted = limit.burst // 8 if limit.burst else rate * _DEFAULT_BURST_SECONDS
    # TBF cuts up a super-packet that exceeds the burst, but drops a plain frame that does.
    burst = max(wanted, rate * _SHORTEST_BURST_SECONDS, 2 * (mtu + _ETHERNET_HEADER))
    parameters = {
        "rate": _u32(rate),
        "rate___reserved": _LINK_LAYER_ETHERNET,
        "limit": _u32(rate * _QUEUE_SECONDS + _SUPER_PACKET_BYTES),
    }
    options = [["TCA_TBF_PARMS", parameters], ["TCA_TBF_RATE64", rate], ["TCA_TBF_BURST", _u32(burst)]]
    message = _TokenBucket()
    message.update(index=index, handle=_HANDLE, parent=TC_H_ROOT)
    message["attrs"] = [["TCA_KIND", "tbf"], ["TCA_OPTIONS", {"attrs": options}]]
    message["header"].update(
        type=RTM_NEWQDISC, flags=NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE
    )
    with explained("limit the pod's bandwidth with a tbf qdisc"):
        netlink.nlm_request_batch([message])


def read_limits() -> dict[int, RateLimit]:
    """By the index of each link in this thread's namespace that `put_limit` has limited."""
    limits = {}
    for (index, *_), found in dump(RTM_GETQDISC, _TCMSG, lambda header: header[1:] == (_HANDLE, TC_H_ROOT)):
        if text(found[_TCA_KIND]) == "tbf":
            options = attributes(found[_TCA_OPTIONS])
            rate, ticks = _TBF_PARMS.unpack_from(options[_TCA_TBF_PARMS])
            if _TCA_TBF_RATE64 in options:
                (rate,) = struct.unpack("=Q", options[_TCA_TBF_RATE64])
            limits[index] = RateLimit(8 * rate, 8 * round(rate * ticks * _TICK_SECONDS) or None)
    return limits


def _u32(number: float) -> int:
    return min(int(number), _U32_MAX)
