"""The nftables table of encryption, which does what routes cannot.

Under `require` it refuses pods' traffic that arrives in the clear. It asks the routes: what would be answered
through the WireGuard link must have come through it. On eBPF, bpf/lib/encryption.h does the same for the
packets that never reach netfilter.
"""

from collections.abc import Collection

from dataplane.addresses import Network, gateway_of
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.netfilter.rewrite import rewrite
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.tags import POD_LINK_PREFIX, WIREGUARD_NAME
from dataplane.node.encryption.plan import EncryptionConfig
from dataplane.node.encryption.rules import CLEAR_MARK
from dataplane.state import WireGuardLink

TABLE_NAME = "dataplane_encryption"
TABLE = f"inet {TABLE_NAME}"
_IP = {family.version: family.ip for family in FAMILIES}

# A peer that dials a node port does so in the clear, and perhaps at an address from which WireGuard would
# not accept the reply. But that reply is routed while it still has the pod's address, so a mark keeps it out
# of the link. The request is marked too, for firewalls that check the reverse path.
_NAT_REPLIES = f"""
    chain mark_clear_connections {{
        type filter hook prerouting priority dstnat + 5
        ct status dnat iifname != "{WIREGUARD_NAME}" meta mark 0 jump mark_if_routed_to_link
    }}
    chain mark_if_routed_to_link {{
        ct direction reply fib daddr oifname "{WIREGUARD_NAME}" meta mark set {CLEAR_MARK}
        ct direction original fib saddr oifname "{WIREGUARD_NAME}" meta mark set {CLEAR_MARK}
    }}
    chain unmark_forwarded {{
        type filter hook forward priority raw
        meta mark {CLEAR_MARK} meta mark set 0
    }}
    chain unmark_local {{
        type filter hook input priority raw
        meta mark {CLEAR_MARK} meta mark set 0
    }}
"""
# By IP version: the errors that quote a packet, and the bit of the ICMP message at which its destination is.
_ERRORS = {
    4: ("icmp type { destination-unreachable, time-exceeded, parameter-problem }", 192),
    6: ("icmpv6 type { destination-unreachable, packet-too-big, time-exceeded, parameter-problem }", 256),
}


class GuardTable:
    """Writes the table, and again when it has been changed."""

    def __init__(self) -> None:
        self._script = ""
        self._fingerprint: object = None

    def ensure(self, config: EncryptionConfig, *, has_nat: bool) -> None:
        """Write the table, or remove an unneeded one. `has_nat` says that netfilter carries Services."""
        chains = _NAT_REPLIES if has_nat and config.link else ""
        if config.is_required:
            chains += _refusal(config.own.pod_cidrs, config.link) + _icmp_errors(config.own.pod_cidrs)
        script = f"table {TABLE} {{{chains}}}\n"
        if not chains:
            self._script = ""
            for leftover in nftables_table(TABLE_NAME):
                leftover.remove()
        elif script != self._script or not self.is_intact():
            self._script = ""
            try:
                rewrite(TABLE_NAME, script)
            except DataplaneError as error:
                raise DataplaneError(f"cannot write the table {TABLE}: {error}") from None
            self._script, self._fingerprint = script, readback.fingerprint(TABLE_NAME)

    def is_intact(self) -> bool:
        return not self._script or readback.fingerprint(TABLE_NAME) == self._fingerprint


def _refusal(pod_cidrs: Collection[Network], link: WireGuardLink | None) -> str:
    # WireGuard authenticates its own packets. They are the most numerous, so they come first.
    outer = (
        [f"udp dport {link.port} {_IP[a.version]} daddr {a} accept\n" for a in link.addresses] if link else []
    )
    to_pods = "".join(f"{_IP[c.version]} daddr {c} goto unencrypted\n" for c in pod_cidrs)
    return f"""
    counter unencrypted {{ }}
    chain check_arrival {{
        type filter hook prerouting priority raw - 10
        {"".join(outer)}
        iifname "{POD_LINK_PREFIX}*" accept
        iifname "{WIREGUARD_NAME}" accept
        iif lo accept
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
"""


def _icmp_errors(pod_cidrs: Collection[Network]) -> str:
    """An error about a packet for a pod quotes that packet. From the pods' gateway, it is encrypted too."""
    rules = []
    for cidr in pod_cidrs:
        (errors, offset), mask, network = _ERRORS[cidr.version], int(cidr.netmask), int(cidr.network_address)
        quotes_pod = f"@th,{offset},{cidr.max_prefixlen} & {mask:#x} == {network:#x}"
        rules.append(f"{errors} {quotes_pod} {_IP[cidr.version]} saddr set {gateway_of(cidr)}\n")
    return f"""
    chain reroute_errors {{
        type route hook output priority mangle
        meta l4proto udp accept
        meta l4proto tcp accept
        oifname {{ "lo", "{WIREGUARD_NAME}" }} accept
        oifname "{POD_LINK_PREFIX}*" accept
        {"".join(rules)}
    }}
"""
