"""Asking the kernel's routes about one packet, as `ip route get` does."""

import errno
import os
from typing import Any, NamedTuple

from pyroute2 import IPRoute, NetlinkError

from dataplane.addresses import Address, parse_address
from dataplane.errors import DataplaneError

_RTN_LOCAL = 2
# The sender is told of a missing, unreachable or prohibiting route, but not of a blackhole or rp_filter.
_ANSWERED = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES)
_SILENT = (errno.EINVAL, errno.EXDEV)


class FoundRoute(NamedTuple):
    ifindex: int
    via: Address | None
    is_local: bool


class NoRoute(NamedTuple):
    is_answered: bool


def look_up_route(
    netlink: IPRoute, destination: Address, source: Address | None = None, arrival: int = 0
) -> FoundRoute | NoRoute:
    """`arrival` is the ifindex by which a forwarded packet came in."""
    selectors: dict[str, Any] = {"dst": str(destination), "src": source and str(source), "iif": arrival}
    try:
        (route,) = netlink.route("get", **{name: value for name, value in selectors.items() if value})
    except NetlinkError as error:
        if error.code in (*_ANSWERED, *_SILENT):
            return NoRoute(error.code in _ANSWERED)
        raise DataplaneError(
            f"cannot look up the route to {destination}: {os.strerror(error.code)}"
        ) from None
    via = route.get("gateway") or (route.get("via") or {}).get("addr")
    return FoundRoute(route.get("oif"), parse_address(via) if via else None, route["type"] == _RTN_LOCAL)
