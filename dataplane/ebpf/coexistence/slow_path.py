"""Sending Service traffic from the network by the detour, for as long as the operator's rules need it."""

import logging
import time
from collections.abc import Callable, Collection, Mapping

from pyroute2 import IPRoute

from dataplane.ebpf.coexistence.detour import Detour, addresses_for, end_udp_flows
from dataplane.ebpf.coexistence.host_rules import HostRules, HostRulesWatch
from dataplane.ebpf.maps import THIS_NODE, ClaimedMap
from dataplane.errors import DataplaneError
from dataplane.problems import Problems, printable
from dataplane.state import Endpoint, Frontend, FrontendKey, LocalNode, Protocol, Uplink

log = logging.getLogger(__name__)

# A firewall that reloads is without rules for a moment, and its connections' marks should outlast that.
_LINGER_SECONDS = 5.0


class SlowPath:
    """Follows the operator's rules, and keeps the detour and the `untracked` map in step with them.

    `frontends` is a live view of those in force. `link` is the detour's, while there is one.
    """

    def __init__(
        self,
        iproute: IPRoute,
        untracked: ClaimedMap,
        frontends: Collection[FrontendKey],
        problems: Problems,
        *,
        skips_rules: bool,
    ) -> None:
        self._untracked, self._frontends, self._problems = untracked, frontends, problems
        self._rules = None if skips_rules else HostRulesWatch()
        self._detour = Detour(iproute)
        self._evaluated_for: tuple[HostRules, LocalNode] | None = None
        self._reasons_by_version: dict[int, list[str]] = {}
        self._needed_at: dict[int, float] = {}
        self._own_endpoints: set[FrontendKey] = set()
        self._stale: set[FrontendKey] = set()
        self.link: Uplink | None = None
        self.reasons: list[str] = []

    def watch(self, alert: Callable[[], None]) -> None:
        self._detour.watch(alert)
        if self._rules:
            self._rules.start(alert)

    def note_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        """Notes the UDP frontends whose conntrack flows these changes make stale.

        Call it before the changes are in force, and `end_stale_flows` afterwards.
        """
        for key, frontend in changes.items():
            is_new = key not in self._frontends
            if is_new and self._evaluated_for and key.address in self._evaluated_for[1].addresses:
                self._evaluated_for = None
            if key.protocol is not Protocol.UDP:
                continue
            # A flow to the very address and port that it has dialled takes no detour.
            if frontend and Endpoint(key.address, key.port) in frontend.backends | (
                frontend.outsider_backends or set()
            ):
                self._own_endpoints.add(key)
                self._stale.add(key)
            elif is_new or not frontend or key in self._own_endpoints:
                self._own_endpoints.discard(key)
                self._stale.add(key)

    def end_stale_flows(self) -> None:
        keys, self._stale = self._stale, set()
        if keys and self.link:
            ports = {key.port for key in keys}
            try:
                end_udp_flows(keys, ports.pop() if len(ports) == 1 else None)
            except OSError as error:
                log.warning("cannot yet end stale UDP flows: %s", error)
                self._stale = keys

    def refresh(self, node: LocalNode) -> bool:
        """Follow the rules, and repair. True if the untracked frontends have changed."""
        changed = False
        try:
            rules = self._rules.current() if self._rules else HostRules()
            if (rules, node) != self._evaluated_for:
                keys = rules.untracked(node, self._frontends)
                changed = self._untracked.set(THIS_NODE, ((key._asdict(), 1) for key in keys))
                self._reasons_by_version = rules.reasons_to_detour(node)
                self._evaluated_for = rules, node
            self._ensure_detour(node)
        except (DataplaneError, OSError) as error:
            self.link = None
            self._problems.set(self, f"Service traffic skips the node's rules before routing: {error}")
        else:
            self._problems.clear(self)
        return changed

    def settle(self) -> None:
        """Logs new reasons, ends stale flows, and removes a detour that is no longer needed.

        Call it once the datapath follows the last `refresh`.
        """
        former, self.reasons = self.reasons, _lines(self._reasons_by_version) if self.link else []
        for line in set(self.reasons) - set(former):
            log.info("%s", line)
        self.end_stale_flows()
        if self._evaluated_for and not self._needed_at:
            try:
                self._detour.remove()
            except (DataplaneError, OSError) as error:
                self._problems.set(self, f"cannot remove the detour: {error}")

    def _ensure_detour(self, node: LocalNode) -> None:
        now = time.monotonic()
        recent = {version: at for version, at in self._needed_at.items() if now - at < _LINGER_SECONDS}
        self._needed_at = recent | dict.fromkeys(self._reasons_by_version, now)
        addresses = addresses_for(node, self._needed_at)
        self.link = self._detour.ensure(addresses, self._frontends) if addresses else None


def _lines(reasons: Mapping[int, list[str]]) -> list[str]:
    return [
        printable(f"IPv{version} Service traffic from outside passes netfilter, since {reason}")
        for version, listed in reasons.items()
        for reason in listed
    ]
