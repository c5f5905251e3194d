"""Checks that the kernel has what the backends need."""

from collections.abc import Iterator
from pathlib import Path

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.ebpf.load.compilation import OLDEST_BCC
from dataplane.ebpf.load.loader import try_loading
from dataplane.ebpf.preflight import Cause, PreflightError, explain_failed_load
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.nftables.table import supported_timeouts

_REMEDIES = {
    Cause.OLD_KERNEL: "Upgrade to Linux 5.15 or later, or to a kernel with its BPF features.",
    Cause.NO_PERMISSION: "Give the agent CAP_SYS_ADMIN, and a seccomp profile that allows bpf(2).",
    Cause.NO_BPFFS: "Mount a BPF file system at /sys/fs/bpf, and let the agent see it.",
    Cause.NO_BCC: "Install the packages python3-bpfcc and linux-libc-dev.",
    Cause.COMPILER: f"Install bcc {OLDEST_BCC} or later and linux-libc-dev, or use the image.",
    Cause.LINK_TYPE: "Name a link with Ethernet headers in --uplink.",
    Cause.ATTACH: "Remove the other filter or qdisc.",
}
_ANY_IDLE_SECONDS = 3600
_REPORT_IT = "Please report it, with the agent's log and `dpctl dump`."


def check_kernel(context: CheckContext) -> Iterator[Finding]:
    """Report why a running agent fell back from eBPF. If none runs, try to load the programs here."""
    if snapshot := context.snapshot:
        if snapshot.fallback_cause:
            yield _without_ebpf(Cause(snapshot.fallback_cause), snapshot.fallback_reason)
        yield from _ipv6(context)
    elif failure := _ebpf_preflight_error():
        yield _without_ebpf(failure.cause, str(failure))
        yield from _fallback()


def _without_ebpf(cause: Cause, reason: str | None) -> Finding:
    return Finding(
        f"eBPF is unavailable, which leaves the slower netlink backend: {reason}",
        f"{_REMEDIES.get(cause, _REPORT_IT)} Then restart the agent. Or settle for --backend netlink.",
    )


def _ebpf_preflight_error() -> PreflightError | None:
    if "bpf" not in Path("/proc/filesystems").read_text().split():
        return PreflightError(Cause.OLD_KERNEL, "the kernel was built without CONFIG_BPF_SYSCALL")
    try:
        try_loading()
    except (DataplaneError, OSError) as error:
        return explain_failed_load(error)
    return None


def _fallback() -> Iterator[Finding]:
    try:
        supported_timeouts(_ANY_IDLE_SECONDS, Limits())
    except DataplaneError as error:
        yield Finding(
            f"the netlink backend is unavailable too: {error}",
            "Install nftables 1.0.6 or later, on a kernel with nf_tables, NAT, logging and conntrack labels.",
        )


def _ipv6(context: CheckContext) -> Iterator[Finding]:
    desired = context.snapshot and context.snapshot.desired
    if not desired or all(cidr.version == 4 for cidr in desired.own.networks):
        return
    if not Path("/proc/sys/net/ipv6").exists():
        yield Finding(
            "this Node has an IPv6 pod CIDR, and its kernel has no IPv6",
            "Boot without ipv6.disable=1.",
        )
