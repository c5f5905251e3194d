"""Turning on IP forwarding, without costing the node the routes that it learns from routers."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl

_STRICT_RP_FILTER, LOOSE_RP_FILTER = "1", "2"

_Setting = tuple[Callable[[str, str], bool], str, str]


def ensure_forwarding(versions: Collection[int], links: Collection[str]) -> list[str]:
    """Turn on forwarding for these IP versions and links. Returns the sysctls that had to change."""
    changed = []
    try:
        for write, name, value in _settings(versions, links):
            with suppress(FileNotFoundError):  # a link may have gone, or have no IPv6
                if write(name, value):
                    changed.append(name)
    except OSError as error:
        raise DataplaneError(f"cannot turn on IP forwarding: {error.filename}: {error.strerror}") from None
    return changed


def _settings(versions: Collection[int], links: Collection[str]) -> Iterator[_Setting]:
    if 4 in versions:
        yield sysctl.ensure, "ipv4/ip_forward", "1"
        yield from ((sysctl.ensure, f"ipv4/conf/{link}/forwarding", "1") for link in links)
    if 6 in versions:
        # A router ignores advertisements unless told otherwise, and would lose its default route.
        # A link's own `forwarding` only says that it acts as one, so that is given back too.
        listening = [link for link in links if _listens_to_routers(link)]
        yield from ((sysctl.override, f"ipv6/conf/{link}/accept_ra", "2") for link in listening)
        yield from ((sysctl.override, f"ipv6/conf/{link}/forwarding", "1") for link in listening)
        yield from ((sysctl.ensure, f"ipv6/conf/{link}/forwarding", "1") for link in ("all", *links))


def _listens_to_routers(link: str) -> bool:
    """Whether the link takes router advertisements as a host, or did before the agent came."""
    accept_ra = f"ipv6/conf/{link}/accept_ra"
    with suppress(FileNotFoundError):
        is_host = sysctl.read(f"ipv6/conf/{link}/forwarding") == "0"
        return sysctl.read(accept_ra) == "1" and (is_host or sysctl.is_overridden(accept_ra))
    return False


def loosen_rp_filter(link: str, owner: str) -> None:
    """Make a link's strict reverse path filter loose. The larger of its value and the node's applies."""
    with suppress(FileNotFoundError):
        if max(sysctl.read(f"ipv4/conf/{each}/rp_filter") for each in ("all", link)) == _STRICT_RP_FILTER:
            sysctl.override(f"ipv4/conf/{link}/rp_filter", LOOSE_RP_FILTER, owner)
