"""The command that has a firewall accept something, in the words of the program that manages it."""

import re
from collections.abc import Iterable, Sequence

from dataplane.addresses import Network
from dataplane.node.firewall.traversal import Drop

# Others' names get into a command only if no shell, and no nft, could read anything else into them.
_PLAIN_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_ZONE_CHAIN = re.compile(r"filter_IN_(?!policy_)([\w-]+)", re.ASCII)
_IPTABLES_TABLES = ("filter", "mangle", "security")
_IPTABLES_CHAINS = ("INPUT", "FORWARD")
_MOST_LISTED_PORTS = 8
_RICH_RULE = (
    "--add-rich-rule='rule family=ipv{0.version} source address={0} port port={1} protocol={2} accept'"
)
# A zone's sources decide only on what comes from them. The policy may exist already.
_INTO_TRUSTED_ZONE = (
    "firewall-cmd --permanent --new-policy=pods; "
    "for option in set-target=ACCEPT add-ingress-zone=ANY add-egress-zone=trusted; "
    "do firewall-cmd --permanent --policy=pods --$option; done; "
)
_IP = {4: "ip", 6: "ip6"}


def opening_ports(
    drop: Drop, protocol: str, ports: Sequence[int], sources: Sequence[Network] = ()
) -> str | None:
    """The command that opens `ports`, which are sorted, to `sources`, or without those to all."""
    ranges = _ranges(ports)
    listed = ",".join(ranges)
    with_colons = listed.replace("-", ":")
    if _is_ufw(drop):
        return _all(
            f"ufw allow proto {protocol} from {each} to any port {with_colons}"
            for each in [*map(str, sources)] or ["any"]
        )
    if _is_firewalld(drop):
        zones = (found[1] for chain in drop.visited if (found := _ZONE_CHAIN.fullmatch(chain)))
        options = [_RICH_RULE.format(source, each, protocol) for source in sources for each in ranges]
        return _firewalld(next(zones, None), options or [f"--add-port={each}/{protocol}" for each in ranges])
    if iptables := _iptables(drop):
        source = f" -s {','.join(map(str, sources))}" if sources else ""
        match = f"-m multiport --dports {with_colons}" if len(ranges) > 1 else f"--dport {with_colons}"
        return f"{iptables}{source} -p {protocol} {match} -j ACCEPT"
    source = f"{_addresses('saddr', sources)} " if sources else ""
    return _nft(drop, [f"{source}{protocol} dport {{ {listed} }}"])


def forwarding(drop: Drop, networks: Sequence[Network], *, inbound: bool) -> str | None:
    """The command that allows forwarding from and to `networks`, which are of one family.

    `inbound` says that what goes to them is dropped.
    """
    if _is_ufw(drop):
        return _all(f"ufw route allow {side} {each}" for each in networks for side in ("from", "to"))
    if _is_firewalld(drop):
        trust = _firewalld("trusted", [f"--add-source={each}" for each in networks])
        return _INTO_TRUSTED_ZONE + trust if inbound else trust
    if iptables := _iptables(drop):
        return _all(f"{iptables} {side} {','.join(map(str, networks))} -j ACCEPT" for side in ("-s", "-d"))
    return _nft(drop, [_addresses(side, networks) for side in ("saddr", "daddr")])


def _ranges(ports: Sequence[int]) -> list[str]:
    """The ports as text. Many become two ranges, since the node's own port lies far from the Services'."""
    if len(ports) <= _MOST_LISTED_PORTS:
        return list(map(str, ports))
    gap = max(range(1, len(ports)), key=lambda at: ports[at] - ports[at - 1])
    return [f"{part[0]}-{part[-1]}" if part[1:] else str(part[0]) for part in (ports[:gap], ports[gap:])]


def _is_ufw(drop: Drop) -> bool:
    return any(chain.startswith(("ufw-", "ufw6-")) for chain in drop.visited)


def _is_firewalld(drop: Drop) -> bool:
    return drop.base.table.name == "firewalld" or any(chain.endswith("_ZONES") for chain in drop.visited)


def _firewalld(zone: str | None, options: list[str]) -> str:
    words = ["firewall-cmd", "--permanent", *([f"--zone={zone}"] if zone else []), *options]
    return f"{' '.join(words)} && firewall-cmd --reload"


def _iptables(drop: Drop) -> str | None:
    """The start of the command, if the chain is iptables'. A rule of nft's could make it unreadable there."""
    table, chain = drop.base.table, drop.base.name
    if table.family == "inet" or table.name not in _IPTABLES_TABLES or chain not in _IPTABLES_CHAINS:
        return None
    program = f"{table.family}tables-{'legacy' if table.is_legacy else 'nft'}"
    return f"{program}{'' if table.name == 'filter' else f' -t {table.name}'} -I {chain}"


def _nft(drop: Drop, matches: list[str]) -> str | None:
    table, chain = drop.base.table, drop.base.name
    if not (_PLAIN_NAME.fullmatch(table.name) and _PLAIN_NAME.fullmatch(chain)):
        return None
    return _all(f"nft 'insert rule {table.family} {table.name} {chain} {match} accept'" for match in matches)


def _addresses(side: str, networks: Sequence[Network]) -> str:
    return f"{_IP[networks[0].version]} {side} {{ {', '.join(map(str, networks))} }}"


def _all(commands: Iterable[str]) -> str:
    return " && ".join(commands)
