"""The nftables table that refuses pods' traffic which arrives in the clear, under `--encryption require`.

It asks the routes: what would be answered through the WireGuard link must have come through it. On eBPF,
bpf/lib/encryption.h does the same for the packets that never reach netfilter.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from dataplane.addresses import Network
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.syntax import deletion_of
from dataplane.kernel.tags import POD_LINK_PREFIX, WIREGUARD_NAME
from dataplane.leftover import Leftover

TABLE_NAME = "dataplane_encryption"
TABLE = f"inet {TABLE_NAME}"


class GuardTable:
    """Writes the table, and again when it has been changed."""

    def __init__(self) -> None:
        self._script = ""
        self._fingerprint: object = None

    def ensure(self, pod_cidrs: Collection[Network]) -> None:
        script = _table(pod_cidrs)
        if script != self._script or not self.is_intact():
            self._script = ""
            try:
                run_nft(deletion_of(TABLE) + script)
            except DataplaneError as error:
                raise DataplaneError(f"cannot write the table {TABLE}: {error}") from None
            self._script, self._fingerprint = script, readback.fingerprint(TABLE_NAME)

    def is_intact(self) -> bool:
        return not self._script or readback.fingerprint(TABLE_NAME) == self._fingerprint


def leftovers() -> list[Leftover]:
    with suppress(OSError):  # a kernel without nftables
        if readback.table_exists(TABLE_NAME):
            return [Leftover("nftables table", TABLE, partial(run_nft, deletion_of(TABLE)))]
    return []


def _table(pod_cidrs: Collection[Network]) -> str:
    to_pods = "".join(f"{'ip' if c.version == 4 else 'ip6'} daddr {c} goto unencrypted\n" for c in pod_cidrs)
    return f"""table {TABLE} {{
    counter unencrypted {{ }}
    chain check_arrival {{
        type filter hook prerouting priority raw - 10
        iifname {{ "lo", "{WIREGUARD_NAME}" }} accept
        iifname "{POD_LINK_PREFIX}*" accept
        fib saddr oifname "{WIREGUARD_NAME}" goto unencrypted
        fib saddr oif missing goto without_route
    }}
    # Without the link, the routes back are unreachable ones. A bridge also shows what it merely passes on.
    chain without_route {{
        ip saddr 0.0.0.0 accept
        ip6 saddr {{ ::, fe80::/10 }} accept
        fib saddr type local accept
        fib daddr type local goto unencrypted
        {to_pods}
    }}
    chain unencrypted {{
        counter name unencrypted drop
    }}
}}
"""
