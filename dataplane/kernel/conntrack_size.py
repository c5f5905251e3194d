"""The size of the kernel's conntrack table, which is a setting of the whole machine."""

import logging
import os
from functools import cache

from dataplane.kernel import sysctl
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_MAX, _BUCKETS = "netfilter/nf_conntrack_max", "netfilter/nf_conntrack_buckets"
_PER_CORE, _MINIMUM, _PER_BUCKET = 32_768, 131_072, 4  # kube-proxy's defaults
_UNLIMITED = 0
_ENLARGE = "enlarge the conntrack table"


@cache
def kube_proxy_connections() -> int:
    """The number of connections that kube-proxy makes room for on this machine."""
    return max(_PER_CORE * (os.cpu_count() or 1), _MINIMUM)


def make_room(problems: Problems, connections: int = 0) -> None:
    """Enlarge the table to hold `connections`, and at least kube-proxy's number.

    It never shrinks the table, and does nothing if conntrack is not loaded.
    """
    connections = max(connections, kube_proxy_connections())
    try:
        _raise_to(_BUCKETS, connections // _PER_BUCKET)
        _raise_to(_MAX, connections)
    except FileNotFoundError:
        pass
    except OSError as error:
        problems.set(_ENLARGE, f"cannot {_ENLARGE}: {error}")
        return
    problems.clear(_ENLARGE)


def _raise_to(name: str, least: int) -> None:
    if not _UNLIMITED < (found := int(sysctl.read(name))) < least:
        return
    if sysctl.is_writable(name):
        sysctl.override(name, str(least))
        log.info("raised net/%s from %d to %d", name, found, least)
    else:
        _warn_once(name, least)


@cache
def _warn_once(name: str, least: int) -> None:
    log.warning("this node is a container, so its machine must raise net/%s to %d", name, least)
