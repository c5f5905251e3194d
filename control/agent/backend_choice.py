"""Opening a backend, and falling back from eBPF to netlink."""

import logging
from collections.abc import Callable
from contextlib import suppress

from pyroute2 import IPRoute

from control.agent.lifecycle import KERNEL_FAILURES, Lifecycle, Phase
from control.agent.loop import Loop, Priority
from control.agent.startup.options import Options
from control.leftovers import ebpf_leftovers, netlink_leftovers
from dataplane.backend import Backend, Damage, Suspect
from dataplane.domain_names import ReadLearned
from dataplane.ebpf import preflight
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.hooks.xdp import XdpMode
from dataplane.ebpf.load.loader import load
from dataplane.ebpf.policy.learned import left_by_programs
from dataplane.ebpf.preflight import Cause, PreflightError
from dataplane.ebpf.removal import programs_run
from dataplane.errors import DataplaneError
from dataplane.leftover import Leftover
from dataplane.nftables.backend import NetlinkBackend
from dataplane.node.host_links import HostLinks
from dataplane.problems import Problems, one_line

log = logging.getLogger(__name__)


class NoBackendError(Exception):
    """No backend can run, which ends the agent. It is no DataplaneError, since those are tried again."""


class BackendChoice:
    """Holds the backend in use. eBPF is tried for real, so `backend` may change until one is activated.

    Once programs of ours run on the node there is no way back but `--backend netlink`: a fallback
    would reset connections because of a bad release. A failure is then raised, to be tried again.
    """

    def __init__(
        self,
        options: Options,
        loop: Loop,
        lifecycle: Lifecycle,
        iproute: IPRoute,
        problems: Problems,
        announce_fallback: Callable[[str], None],
    ) -> None:
        self._options, self._loop, self._lifecycle = options, loop, lifecycle
        self._iproute, self._problems, self._announce_fallback = iproute, problems, announce_fallback
        self.backend: Backend | None = None
        self.fallback: PreflightError | None = None
        self._programs_run = False  # ours or an earlier agent's
        self.is_alone = False  # nothing of the other backend is left to take packets

    @property
    def name(self) -> str:
        return "netlink" if self.fallback or self._options.backend == "netlink" else "ebpf"

    def require_backend(self) -> Backend:
        if self.backend is None:
            raise DataplaneError("the agent has no backend yet; `dpctl status` says why")
        return self.backend

    def open(self) -> None:
        if self.name == "netlink":
            self._open_netlink()
            return
        self._programs_run = programs_run(self._iproute)
        try:
            self._open_ebpf()
        except KERNEL_FAILURES as error:
            self._fall_back(preflight.explain_failed_load(error))

    def repair_soon(self, damage: Damage) -> None:
        """Repair ahead of all other work, since packets could get past policy. Any thread may call this."""

        def repair() -> None:
            if self._lifecycle.phase >= Phase.ACTIVE:
                with suppress(*KERNEL_FAILURES):  # the usual repairs follow, and report a failure
                    self.require_backend().repair(damage)

        self._loop.post(repair, Priority.REPAIR)

    def check_links(self, host_links: HostLinks) -> None:
        """Fall back if eBPF cannot use the node's links."""
        if self.name != "ebpf":
            return
        try:
            preflight.require_known_header(host_links)
            if not self._programs_run:
                preflight.require_free_hooks(self._iproute, host_links)
        except PreflightError as cause:
            self._fall_back(cause)

    def activate(self) -> bool:
        """Have the backend take over. Returns False if it could not, and the agent has fallen back."""
        try:
            self.require_backend().activate()
        except KERNEL_FAILURES as error:
            if self.name != "ebpf":
                raise
            self._fall_back(PreflightError(Cause.ATTACH, str(error)))
            return False
        self._programs_run = self.name == "ebpf"
        return True

    def remove_other_backend(self, inherit_learned: Callable[[ReadLearned], None]) -> None:
        """Remove what the other backend left. This follows activation, so that pods always have one."""
        if self.is_alone:
            return
        is_ebpf = self.name == "ebpf"
        if is_ebpf:  # beside another proxy, it uses the policy table itself
            leftovers = _remove_all(netlink_leftovers(policy=self._options.services))
        else:
            # Its programs learn addresses for domain names until they are detached.
            with left_by_programs(self._options.bpffs_dir) as read:
                leftovers = _remove_all(ebpf_leftovers(self._iproute, self._options.bpffs_dir))
                inherit_learned(read)
            self.require_backend().repair(Suspect.TABLES)
        if leftovers:
            log.info("removed what the %s backend left", "netlink" if is_ebpf else "eBPF")
        self.is_alone = True

    def _fall_back(self, cause: PreflightError) -> None:
        if self._programs_run:
            raise DataplaneError(f"{cause}; the programs that already run stay in force")
        self.backend = None
        try:
            _remove_all(ebpf_leftovers(self._iproute, self._options.bpffs_dir))
        except KERNEL_FAILURES as error:  # `remove_other_backend` tries again
            log.warning("cannot yet remove what the attempt at eBPF left: %s", error)
        if demand := self._options.demand_for_ebpf:
            raise NoBackendError(f"{demand}: {str(cause).removeprefix(f'{demand}: ')}")
        self.fallback = cause
        message = f"eBPF is unavailable, so the slower netlink backend runs: {one_line(str(cause))}"
        log.warning("%s", message)
        self._open_netlink()
        self._announce_fallback(message)

    def _open_netlink(self) -> None:
        options = self._options
        try:
            self.backend = NetlinkBackend(
                self._iproute,
                self._problems,
                options.limits,
                options.tcp_idle_timeout,
                options.state_dir,
                on_damage=self.repair_soon,
            )
        except KERNEL_FAILURES as error:
            raise NoBackendError(str(error)) from None

    def _open_ebpf(self) -> None:
        options = self._options
        self.backend = EbpfBackend(
            load(options.bpffs_dir, options.limits),
            self._iproute,
            self._problems,
            options.limits,
            options.tcp_idle_timeout,
            XdpMode(options.xdp),
            beside_proxy=not options.services,
            skips_host_rules=options.host_rules == "skip",
            uses_netkit=options.pod_link == "netkit",
            on_damage=self.repair_soon,
        )


def _remove_all(leftovers: list[Leftover]) -> list[Leftover]:
    for leftover in leftovers:
        leftover.remove()
    return leftovers
