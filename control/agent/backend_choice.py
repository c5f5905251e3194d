"""Which backend runs, and falling back."""

import logging
from collections.abc import Callable

from pyroute2 import IPRoute, NetlinkError

from control.agent.startup.options import Options
from control.leftovers import ebpf_leftovers, netlink_leftovers
from dataplane.backend import Backend
from dataplane.ebpf import preflight
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.hooks.xdp import XdpMode
from dataplane.ebpf.load.loader import load
from dataplane.ebpf.preflight import Cause, PreflightError
from dataplane.ebpf.removal import programs_run
from dataplane.errors import DataplaneError
from dataplane.nftables.backend import NetlinkBackend
from dataplane.node.host_links import HostLinks
from dataplane.problems import Problems, one_line

log = logging.getLogger(__name__)

_FAILURES = (DataplaneError, OSError, NetlinkError)


class NoBackendError(Exception):
    """Ends the agent. It is no DataplaneError, since those are tried again."""


class BackendChoice:
    """Tries eBPF for real, up to its activation. Whenever `backend` changes, it must be told everything.

    Once programs of ours run on the node there is no way back but `--backend netlink`: a fallback
    would reset connections because of a bad release. A failure is then raised, to be tried again.
    """

    def __init__(
        self, options: Options, netlink: IPRoute, problems: Problems, announce: Callable[[str], None]
    ) -> None:
        self._options, self._netlink, self._problems, self._announce = options, netlink, problems, announce
        self.backend: Backend | None = None
        self.fallback: PreflightError | None = None
        self._programs_run = self._has_cleared_other = False

    @property
    def name(self) -> str:
        return "netlink" if self.fallback or self._options.backend == "netlink" else "ebpf"

    def open(self) -> None:
        if self.name == "netlink":
            self._open_netlink()
            return
        self._programs_run = programs_run(self._netlink)
        try:
            self.backend = open_ebpf(self._options, self._netlink, self._problems)
        except _FAILURES as error:
            self._give_up_ebpf(preflight.explain_failed_load(error))

    def check_links(self, host_links: HostLinks) -> None:
        if self.name != "ebpf":
            return
        try:
            preflight.require_known_header(host_links)
            if not self._programs_run:
                preflight.require_free_hooks(self._netlink, host_links)
        except PreflightError as obstacle:
            self._give_up_ebpf(obstacle)

    def activate(self, backend: Backend) -> bool:
        """False if another backend has taken its place."""
        try:
            backend.activate()
        except _FAILURES as error:
            if self.name != "ebpf":
                raise
            self._give_up_ebpf(PreflightError(Cause.ATTACH, str(error)))
            return False
        self._programs_run = self.name == "ebpf"
        return True

    def clear_other(self) -> None:
        """After activation, so that pods are never without a backend."""
        if self._has_cleared_other:
            return
        is_ebpf = self.name == "ebpf"
        if is_ebpf:  # beside another proxy, it uses the policy table itself
            remnants = netlink_leftovers(policy=self._options.services)
        else:
            remnants = ebpf_leftovers(self._netlink, self._options.bpffs_dir)
        for remnant in remnants:
            remnant.remove()
        if remnants:
            log.info("removed what the %s backend left", "netlink" if is_ebpf else "eBPF")
        self._has_cleared_other = True

    def _give_up_ebpf(self, obstacle: PreflightError) -> None:
        if self._programs_run:
            raise DataplaneError(f"{obstacle}; the programs that already run stay in force")
        self.backend = None
        try:
            for remnant in ebpf_leftovers(self._netlink, self._options.bpffs_dir):
                remnant.remove()
        except _FAILURES as error:  # `clear_other` tries again
            log.warning("cannot yet remove what the attempt at eBPF left: %s", error)
        if demand := self._options.demand_for_ebpf:
            raise NoBackendError(f"{demand}: {str(obstacle).removeprefix(f'{demand}: ')}")
        self.fallback = obstacle
        message = f"eBPF is unavailable, so the slower netlink backend runs: {one_line(str(obstacle))}"
        log.warning("%s", message)
        self._open_netlink()
        self._announce(message)

    def _open_netlink(self) -> None:
        try:
            self.backend = open_netlink(self._options, self._netlink, self._problems)
        except _FAILURES as error:
            raise NoBackendError(str(error)) from None


def open_netlink(options: Options, netlink: IPRoute, problems: Problems) -> Backend:
    return NetlinkBackend(netlink, problems, options.limits, options.tcp_idle_timeout, options.state_dir)


def open_ebpf(options: Options, netlink: IPRoute, problems: Problems) -> Backend:
    return EbpfBackend(
        load(options.bpffs_dir, options.limits),
        netlink,
        problems,
        options.limits,
        options.tcp_idle_timeout,
        XdpMode(options.xdp),
        beside_proxy=not options.services,
        skips_host_rules=options.host_rules == "skip",
    )
