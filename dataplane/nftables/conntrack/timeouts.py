"""Works out when a flow's last packet passed. Conntrack does not say, but each packet sets the expiry."""

import socket
from contextlib import suppress

from dataplane.kernel import sysctl
from dataplane.kernel.netfilter.conntrack import ASSURED, SEEN_REPLY
from dataplane.kernel.netfilter.conntrack_events import (
    Entry,
)
from dataplane.nftables.ruleset.names import HELD_PORT_SECONDS

SECOND = 10**9
TCP_TIME_WAIT, TCP_CLOSE = 7, 8

_TCP_ESTABLISHED = 3
_TCP_STATES = (
    "syn_sent",
    "syn_recv",
    "established",
    "fin_wait",
    "close_wait",
    "last_ack",
    "time_wait",
    "close",
)
_SCTP_STATES = (
    *("closed", "cookie_wait", "cookie_echoed", "established"),
    *("shutdown_sent", "shutdown_recd", "shutdown_ack_sent", "heartbeat_sent"),
)
_NAMES = {
    **{(socket.IPPROTO_TCP, state): f"tcp_timeout_{name}" for state, name in enumerate(_TCP_STATES, 1)},
    **{(socket.IPPROTO_SCTP, state): f"sctp_timeout_{name}" for state, name in enumerate(_SCTP_STATES, 1)},
    (socket.IPPROTO_UDP, 0): "udp_timeout",
    (socket.IPPROTO_ICMP, 0): "icmp_timeout",
    (socket.IPPROTO_ICMPV6, 0): "icmpv6_timeout",
}


class Timeouts:
    """The timeouts in force, in nanoseconds: the table's own `tcp_timeouts`, and otherwise the node's."""

    def __init__(self, tcp_timeouts: dict[str, int]) -> None:
        self._by_state = {key: _read(name) for key, name in _NAMES.items()}
        for name, seconds in tcp_timeouts.items():
            self._by_state[socket.IPPROTO_TCP, _TCP_STATES.index(name) + 1] = seconds * SECOND
        self._held_port = (
            HELD_PORT_SECONDS * SECOND if tcp_timeouts else self._by_state[socket.IPPROTO_TCP, TCP_TIME_WAIT]
        )
        self._generic = _read("generic_timeout")
        self._stream = _read("udp_timeout_stream")
        self._unacknowledged = _read("tcp_timeout_unacknowledged")

    def last_packet(self, entry: Entry, stop: int, holds_port: bool = False) -> int:
        """Returns the time of the last packet of an entry that was read at the time `stop`."""
        protocol, state, status, start = entry.protocol, entry.state, entry.status, entry.start
        expiry = stop + entry.seconds_left * SECOND
        last = expiry - self._by_state.get((protocol, state), self._generic)
        if protocol == socket.IPPROTO_TCP:
            if state == TCP_CLOSE and not status & SEEN_REPLY:  # a refusal deletes the entry at once
                return stop
            if state == TCP_TIME_WAIT and holds_port:
                last = expiry - self._held_port
            elif state == _TCP_ESTABLISHED and last < start - 2 * SECOND:
                last = expiry - self._unacknowledged
        elif protocol == socket.IPPROTO_UDP and status & ASSURED and expiry - self._stream > start:
            last = expiry - self._stream  # older kernels also assure flows too short to be streams
        return start if last < start else stop if last > stop else last


def _read(name: str) -> int:
    with suppress(FileNotFoundError):  # conntrack is not loaded yet, or lacks the protocol
        return int(sysctl.read(f"netfilter/nf_conntrack_{name}")) * SECOND
    return 0
