"""What keeps the eBPF backend from working on a node."""

import errno
import os
from enum import Enum

from pyroute2 import IPRoute

from dataplane.ebpf.hooks import tc
from dataplane.ebpf.hooks.links import LOOPBACK
from dataplane.errors import DataplaneError
from dataplane.node.host_links import HostLinks


class Cause(Enum):
    """Why the eBPF backend cannot be used. The values label a metric."""

    OLD_KERNEL = "old-kernel"
    NO_PERMISSION = "no-permission"
    NO_BPFFS = "no-bpffs"
    NO_BCC = "no-bcc"
    COMPILER = "compiler"
    VERIFIER = "verifier"
    LINK_TYPE = "link-type"
    ATTACH = "attach"
    OTHER = "other"


# bcc runs in another process and has no error codes, so its words are all there is to go by.
_SIGNS = {
    Cause.OLD_KERNEL: ("the kernel lacks", os.strerror(errno.ENOSYS)),
    Cause.NO_BCC: ("bcc is not installed",),
    Cause.NO_PERMISSION: (os.strerror(errno.EPERM), "Need super-user privileges"),
    Cause.NO_BPFFS: ("no BPF file system",),
    Cause.VERIFIER: ("Failed to load BPF program", "could not open bpf map"),
    Cause.COMPILER: ("bcc failed", "bcc did not finish", "is too old"),
}


class PreflightError(DataplaneError):
    """The eBPF backend cannot work on this node."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def explain_failed_load(error: Exception) -> PreflightError:
    """Works out the cause of a failed load from its message."""
    message = str(error)
    cause = next((cause for cause, signs in _SIGNS.items() if any(s in message for s in signs)), Cause.OTHER)
    if cause is Cause.NO_PERMISSION:
        message += "; the agent needs CAP_SYS_ADMIN, and a seccomp profile that allows bpf(2)"
    return PreflightError(cause, message)


def require_known_header(host_links: HostLinks) -> None:
    """Raises if the main uplink has a link header that the programs cannot take off."""
    if host_links.main.has_foreign_header:
        message = f"{host_links.main.name} leads to the other nodes, and has headers other than Ethernet's"
        raise PreflightError(Cause.LINK_TYPE, message)


def require_free_hooks(iproute: IPRoute, host_links: HostLinks) -> None:
    """Raises if another program is in the way on any link, and changes nothing.

    It runs before anything is attached, since hooks on only some links would break connections that the
    fallback carries.
    """
    for link in (*host_links.uplinks, LOOPBACK):
        try:
            tc.require_room(iproute, link.ifindex, link.name)
        except DataplaneError as error:
            raise PreflightError(Cause.ATTACH, str(error)) from None
