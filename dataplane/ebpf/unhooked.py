"""Masquerade on uplinks without Ethernet headers, such as a VPN's, where no program is attached.

Pod traffic to the outside passes the node's stack both ways, so nftables can do it.
"""

from collections.abc import Mapping

from dataplane.errors import DataplaneError
from dataplane.nftables import elements
from dataplane.nftables.command import run_nft
from dataplane.nftables.removal import is_present
from dataplane.nftables.syntax import FAMILIES, Family, deletion_of
from dataplane.problems import Problems
from dataplane.state import LocalNode, PeerPath

TABLE_NAME = "dataplane_masquerade"
TABLE = f"inet {TABLE_NAME}"

_DELETION = deletion_of(TABLE)
_SETS = ("local_pods", "peer_pods", "unmasqueraded", "peer_addresses")


class UnhookedLinks:
    """The table exists only while there is such a link."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._peers: dict[str, PeerPath] = {}
        self._written_for: LocalNode | None = None
        self._table_may_exist = True  # an earlier agent's

    def update_peers(self, changes: Mapping[str, PeerPath | None]) -> None:
        for name, path in changes.items():
            if path:
                self._peers[name] = path
            else:
                self._peers.pop(name, None)
            self._written_for = None

    def maintain(self, node: LocalNode) -> None:
        try:
            if all(link.mac for link in node.uplinks):
                if self._table_may_exist and is_present(TABLE_NAME):
                    remove()
                self._table_may_exist = False
            elif node is not self._written_for or not is_present(TABLE_NAME):
                self._table_may_exist = True
                run_nft(_DELETION + self._table(node))
                self._written_for = node
        except DataplaneError as error:
            self._problems.set(TABLE, f"cannot masquerade on links without Ethernet headers: {error}")
        else:
            self._problems.clear(TABLE)

    def _table(self, node: LocalNode) -> str:
        known = elements.of_node(node) | elements.of_peers(self._peers.values())
        sets, rules, content = [], [], elements.no_elements()
        for family in FAMILIES:
            for name in (f"{each}{family.version}" for each in _SETS):
                sets.append(f"set {name} {{ type {family.address}; flags interval; }}\n")
                content[name] = known[name]
            rules += _rules(node, family)
        chain = f"chain leaving {{\ntype nat hook postrouting priority 90\n{''.join(rules)}}}\n"
        filling = elements.difference(elements.no_elements(), content, TABLE)
        return f"table {TABLE} {{\n{''.join(sets)}{chain}}}\n{filling}"


def _rules(node: LocalNode, family: Family) -> list[str]:
    ip, v = family.ip, family.version
    leaves_cluster = " ".join(f"{ip} daddr != @{name}{v}" for name in _SETS)
    return [
        f"meta oif {link.ifindex} {ip} saddr @local_pods{v} {leaves_cluster} "
        f"snat {ip} to {elements.text_of(source)} fully-random\n"
        for link in node.uplinks
        for source in link.sources
        if not link.mac and source.version == v
    ]


def remove() -> None:
    run_nft(_DELETION)
