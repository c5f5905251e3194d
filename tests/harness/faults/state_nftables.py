"""A node's nftables and conntrack, as lines."""

import re
from ipaddress import ip_address

from dataplane.kernel.netfilter import conntrack
from tests.harness.node_contents import unowned

_BLOCK = re.compile(r"^\t(\S[^\n]*) \{\n(.*?)^\t\}", re.MULTILINE | re.DOTALL)
_ELEMENTS = re.compile(r"elements = \{(.*?)\}", re.DOTALL)
_PASSING = re.compile(
    # Packets fill these, with entries that expire.
    r"(set (logged|closing|clashed)|map affinity): element"
    # This one follows the node's sockets, whose ports differ from one start to the next.
    r"|set taken_ports: element"
    # These are shared by all Services of one size or timeout, and stay until the table is next replaced.
    r"|(map pickers|map keepers): element|chain (pick_1|keep_for)_"
)
_GENERATION = re.compile(r"ct label (set )?(0x[0-9a-f]+|\d+)")


def ruleset(node):
    lines = set()
    for table in node.run("nft", "--stateless", "list", "ruleset").split("\n}\n")[:-1]:
        name = table.partition(" {")[0]
        lines.add(name)
        for block, body in _BLOCK.findall(table):
            elements = [each for listed in _ELEMENTS.findall(body) for each in listed.split(",")]
            rest = _ELEMENTS.sub("", body).strip()
            if name.endswith("_policy"):
                rest = _GENERATION.sub(r"ct label \1GENERATION", rest)
            lines.add(f"{name}, {block}: {'; '.join(map(str.strip, rest.splitlines()))}")
            lines.update(f"{name}, {block}: element {element.strip()}" for element in elements)
    return {line for line in lines if not _PASSING.search(line)}


def stray_flows(node):
    """The conntrack entries of connections that were opened by a pod that is gone."""
    is_unowned = unowned(node)
    with node.entered():
        sources = {ip_address(flow.original.source) for v in (4, 6) for flow in conntrack.all_flows(v)}
    return {f"conntrack entry from {source}" for source in sources if is_unowned(source)}
