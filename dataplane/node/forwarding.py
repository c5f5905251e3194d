"""IP forwarding."""

from collections.abc import Collection
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.node import sysctl


def ensure_forwarding(versions: Collection[int], links: Collection[str]) -> list[str]:
    """Returns the sysctls that had to change."""
    wanted = {}
    if 4 in versions:
        wanted["ipv4/ip_forward"] = "1"
        wanted |= {f"ipv4/conf/{link}/forwarding": "1" for link in links}
    try:
        if 6 in versions and sysctl.read("ipv6/conf/all/forwarding") != "1":
            # A router ignores advertisements unless told otherwise, and would lose its default route.
            for link in links:
                with suppress(FileNotFoundError):
                    if sysctl.read(f"ipv6/conf/{link}/accept_ra") == "1":
                        wanted[f"ipv6/conf/{link}/accept_ra"] = "2"
            wanted["ipv6/conf/all/forwarding"] = "1"
        if 6 in versions:
            wanted |= {f"ipv6/conf/{link}/forwarding": "1" for link in links}
        return [name for name, value in wanted.items() if _ensure(name, value)]
    except OSError as error:
        raise DataplaneError(f"cannot turn on IP forwarding: {error.filename}: {error.strerror}") from None


def _ensure(name: str, value: str) -> bool:
    """A link may have gone, or have no IPv6."""
    with suppress(FileNotFoundError):
        return sysctl.ensure(name, value)
    return False
