"""What the operator's netfilter rules before routing ask of the datapath, whose redirects would skip them."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from dataplane.addresses import Address
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.node.firewall.check import ChainReader
from dataplane.node.firewall.packet import PacketLink, SamplePacket
from dataplane.node.firewall.prerouting import LEGACY_TABLES, PreroutingAction, actions_of, early_chains
from dataplane.node.firewall.rules import BaseChain, NetfilterHook
from dataplane.node.firewall.traversal import Traversal
from dataplane.state import NODE_PORTS, FrontendKey, LocalNode

_SHARE_OF_A_CORE = 0.01
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_ATTEMPTS = 5
_ANY_POD_LINK = PacketLink(f"{POD_LINK_PREFIX}0", 0)


class HostRules(NamedTuple):
    """The operator's chains before routing at one moment, and what they may do to a packet."""

    chains: tuple[BaseChain, ...] = ()
    actions: frozenset[PreroutingAction] = frozenset()

    def reasons_to_detour(self, node: LocalNode) -> dict[int, list[str]]:
        """Says, by IP version, which chains may act on Service traffic and how."""
        versions = {cidr.version for cidr in node.pod_cidrs}
        verbs: dict[tuple[int, str], set[str]] = {}
        for chain, version, verb, destination in self.actions:
            if version in versions and not (
                destination and _is_no_concern(verb, ip_address(destination), node)
            ):
                verbs.setdefault((version, chain), set()).add(verb)
        reasons: dict[int, list[str]] = {}
        for (version, chain), found in sorted(verbs.items()):
            reasons.setdefault(version, []).append(f"{chain} may {' or '.join(sorted(found))} it")
        return reasons

    def untracked(self, node: LocalNode, keys: Iterable[FrontendKey]) -> list[FrontendKey]:
        """The frontends at the node's own addresses to which pods' traffic is left untracked."""
        if not any(action.verb == "untrack" for action in self.actions):
            return []
        pods = {cidr.version: cidr.network_address + 2 for cidr in node.pod_cidrs}
        found = []
        for address, port, protocol in (key for key in keys if key.address in node.addresses):
            packet = SamplePacket(
                NetfilterHook.PREROUTING,
                address.version,
                _ANY_POD_LINK,
                destination=address,
                protocol=protocol,
                port=port,
                source=pods.get(address.version),
            )
            if port not in NODE_PORTS and Traversal(self.chains, packet).leaves_untracked(packet):
                found.append(FrontendKey(address, port, protocol))
        return found


def _is_no_concern(verb: str, destination: Address, node: LocalNode) -> bool:
    """Whether a rule for this one address needs no detour."""
    if destination in node.addresses:
        # A server at an address of its own, as node-local-dns is, needs only `untracked`.
        return verb == "untrack" and not any(destination in link.all_sources for link in node.links)
    # Docker guards each container's address, and ports that it publishes on loopback.
    inner = {link.ifindex for link in node.uplinks if link.is_bridge and not link.has_default_route}
    return destination.is_loopback or any(
        destination in network for network, index in node.on_link if index in inner
    )


class HostRulesWatch:
    """Keeps the current `HostRules`. It polls, as legacy iptables reports no change."""

    def __init__(self) -> None:
        self._reader = ChainReader(LEGACY_TABLES)
        self._reading = threading.Lock()
        self._current: HostRules | None = None

    def current(self) -> HostRules:
        """Gives the latest rules.

        The first call reads them, so that no packet skips a rule that was there before the agent.
        """
        for _ in range(_ATTEMPTS - 1):
            with suppress(OSError):  # the rules changed while they were read
                return self._current or self._read()
        return self._current or self._read()

    def start(self, alert: Callable[[], None]) -> None:
        """Polls in a thread, since large rulesets take long to read, and calls `alert` there on a change."""

        def watch() -> None:
            spent = 0.0
            while True:
                time.sleep(
                    min(max(spent / _SHARE_OF_A_CORE, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                )
                before, start = self._current or HostRules(), time.thread_time()
                with suppress(OSError):
                    if self._read().actions != before.actions:
                        alert()
                spent = time.thread_time() - start

        threading.Thread(target=watch, name="host-rules", daemon=True).start()

    def _read(self) -> HostRules:
        with self._reading:
            chains = tuple(early_chains(self._reader.read()))
            if self._current is None or chains != self._current.chains:
                self._current = HostRules(chains, frozenset(actions_of(chains)))
            return self._current
