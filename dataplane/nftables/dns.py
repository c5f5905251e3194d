"""Reads copies of the DNS replies that go to pods, to put names into flow records. It caches nothing."""

import threading
import time
from collections.abc import Callable

from dataplane.addresses import PREFIX_BY_SIZE
from dataplane.backend_dns import DnsReply
from dataplane.kernel.netfilter import nflog, nfnetlink
from dataplane.nftables.ruleset.names import DNS_LOG_GROUP
from dataplane.problems import Problems

_UDP_HEADER_SIZE = 8
_BATCH = 512
_BATCH_SECONDS = 0.01


class NflogTap:
    """Delivers the replies that the chain `copy_dns_reply` logs, in batches, from a thread of its own."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems

    def start(self, deliver: Callable[[list[DnsReply]], None]) -> None:
        try:
            listener = nflog.listen(DNS_LOG_GROUP)
        except OSError as error:
            self._problems.set("dns", f"flows get no DNS names: nflog group {DNS_LOG_GROUP}: {error}")
            return
        threading.Thread(target=_run, args=(listener, deliver), name="dns", daemon=True).start()


def _run(listener: nfnetlink.Listener, deliver: Callable[[list[DnsReply]], None]) -> None:
    while True:
        listener.wait()
        # nflog tells no time. Erring early keeps a reply ahead of the connection that follows it.
        earliest = time.monotonic_ns() - int(2 * _BATCH_SECONDS * 1e9)
        deliver([_reply_of(message, earliest) for message in listener.take(_BATCH)])
        time.sleep(_BATCH_SECONDS)


def _reply_of(message: bytes, received: int) -> DnsReply:
    server, pod, _, _, datagram = nflog.split(nflog.parts_of(message).get(nflog.PAYLOAD, b""))
    prefix = PREFIX_BY_SIZE[len(pod)]
    return DnsReply(received, prefix + pod, datagram[_UDP_HEADER_SIZE:], server=prefix + server)
