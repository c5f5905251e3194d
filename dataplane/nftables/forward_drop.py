"""Naming other people's chains that drop forwarded packets by default. No table can overrule them.

Any backend can use this: it needs neither our table nor the nft command.
"""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from dataplane.nftables import nfnetlink
from dataplane.nftables.command import find_tool
from dataplane.nftables.nfnetlink import attributes, text_of
from dataplane.problems import Problems

_GET_CHAINS = 0xA04
_TABLE, _NAME, _HOOK, _POLICY, _HOOK_NUMBER = 1, 3, 4, 5, 1
_FORWARD, _DROP = (2).to_bytes(4, "big"), bytes(4)
_FAMILIES = {1: "inet", 2: "ip", 10: "ip6"}
_LEGACY_TOOLS = {"ip_tables_names": "iptables-legacy", "ip6_tables_names": "ip6tables-legacy"}

# kube-proxy can leave 100,000 chains to read, so looking takes at most this share of the time.
_SHARE_OF_TIME = 0.002
_LONGEST_PAUSE_SECONDS = 60.0


class ForwardDropCheck:
    def __init__(self, problems: Problems, clock: Callable[[], float] = time.monotonic) -> None:
        self._problems, self._clock = problems, clock
        self._due = clock()

    def run(self) -> None:
        """Cheap enough to call every few seconds."""
        if (start := self._clock()) < self._due:
            return
        self._problems.set(
            "forward drop",
            *(
                f"{chain} drops forwarded packets by default; pods lose the traffic that it does not accept"
                for chain in dropping_chains()
            ),
        )
        self._due = start + min((self._clock() - start) / _SHARE_OF_TIME, _LONGEST_PAUSE_SECONDS)


def dropping_chains() -> list[str]:
    """In nftables, which includes iptables-nft, and in iptables-legacy."""
    return [*_in_nftables(), *_in_legacy_iptables()]


def _in_nftables() -> Iterator[str]:
    with suppress(OSError):  # a kernel without nftables has no such chain
        for message in nfnetlink.dump(_GET_CHAINS, socket.AF_UNSPEC):
            chain = dict(attributes(message.body))
            hook = dict(attributes(chain.get(_HOOK, b""))).get(_HOOK_NUMBER)
            if message.family in _FAMILIES and hook == _FORWARD and chain.get(_POLICY) == _DROP:
                table = f"{_FAMILIES[message.family]} {text_of(chain[_TABLE])}"
                yield f"chain {text_of(chain[_NAME])} of table {table}"


def _in_legacy_iptables() -> Iterator[str]:
    for listing, name in _LEGACY_TOOLS.items():
        with suppress(OSError, subprocess.TimeoutExpired):
            # Asking for a table that is not in use would create it.
            if "filter" in Path("/proc/thread-self/net", listing).read_text() and (tool := find_tool(name)):
                rules = subprocess.run([tool, "-S", "FORWARD"], capture_output=True, timeout=5).stdout
                if rules.startswith(b"-P FORWARD DROP"):
                    yield f"chain FORWARD of {name}'s filter table"
