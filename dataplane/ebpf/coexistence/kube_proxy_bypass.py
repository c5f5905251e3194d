"""Keeping kube-proxy's rules off the node's own connections to Services.

Those pass netfilter before any of our hooks, so rules that kube-proxy has left would send them to
endpoints that are long gone. While there are such rules, a table of ours comes first and translates
each Service address to itself, which ends NAT for that connection.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dataplane.addresses import SOCKET_FAMILY
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.readback import table_is_present
from dataplane.kernel.netfilter.rewrite import rewrite
from dataplane.kernel.netfilter.syntax import FAMILIES, deletion_of
from dataplane.node.firewall.check import LEGACY_TABLE_LISTS
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey

TABLE_NAME = "dataplane_shield"
TABLE = f"inet {TABLE_NAME}"

_ENTRY_CHAINS = (("nat", "KUBE-SERVICES"), ("kube-proxy", "services"))  # in iptables and nftables mode
# In nftables mode, this chain refuses each ClusterIP that NAT has not changed. The bypass changes none.
_CLUSTER_IP_CHECK = ("kube-proxy", "cluster-ips-check")
_LEFT_TO_KUBE_PROXY = (
    "kube-proxy's nftables rules carry this node's own connections to Services: "
    "once it is deleted, run `kube-proxy --cleanup`"
)
_SETS = "".join(f"set services{f.version} {{ type {f.frontend_type}; }}\n" for f in FAMILIES)
_RULES = "".join(f"{f.frontend} @services{f.version} dnat {f.ip} to {f.ip} daddr\n" for f in FAMILIES)
_SKELETON = f"table {TABLE} {{\n{_SETS}chain own {{\ntype nat hook output priority -110\n{_RULES}}}\n}}\n"


class KubeProxyBypass:
    """Keeps the bypass table equal to the frontends, for as long as kube-proxy's rules are there."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._keys: set[FrontendKey] = set()
        self._is_up = False

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        added = {key for key, frontend in changes.items() if frontend} - self._keys
        removed = {key for key, frontend in changes.items() if not frontend} & self._keys
        self._keys |= added
        self._keys -= removed
        if self._is_up and (added or removed):
            with self._writing():
                run_nft(_elements("delete", removed) + _elements("add", added))

    def maintain(self) -> None:
        would_refuse = bool(self._keys) and _has_chain(_CLUSTER_IP_CHECK)
        if would_refuse or not (self._keys and may_have_kube_proxys_rules()):
            self._is_up = False
            self._problems.set(TABLE, *([_LEFT_TO_KUBE_PROXY] if would_refuse else []))
            if table_is_present(TABLE_NAME):
                remove()
        elif not (self._is_up and table_is_present(TABLE_NAME)):
            with self._writing():
                rewrite(TABLE_NAME, _SKELETON, _elements("add", self._keys))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except DataplaneError as error:
            self._is_up = False
            self._problems.set(TABLE, f"kube-proxy's rules may steer this node's own connections: {error}")
        else:
            self._is_up = True
            self._problems.clear(TABLE)


def may_have_kube_proxys_rules() -> bool:
    """Whether kube-proxy may have NAT rules on this node.

    Legacy iptables is too costly to read every few seconds, so there any nat table counts.
    """
    if any(map(_has_chain, _ENTRY_CHAINS)):
        return True
    lists = (Path("/proc/thread-self/net", name) for name in LEGACY_TABLE_LISTS.values())
    return any(tables.exists() and "nat" in tables.read_text().split() for tables in lists)


def _has_chain(place: tuple[str, str]) -> bool:
    with suppress(OSError):
        return any(readback.chain_exists(family, *place) for family in SOCKET_FAMILY.values())
    return False


def remove() -> None:
    run_nft(deletion_of(TABLE))


def _elements(verb: str, keys: Iterable[FrontendKey]) -> str:
    return "".join(
        f"{verb} element {TABLE} services{address.version} {{ {address} . {protocol.value} . {port} }}\n"
        for address, port, protocol in keys
    )
