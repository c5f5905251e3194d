"""A FORWARD policy that either kind of iptables has set."""

import pytest

from dataplane.nftables.command import find_tool
from dataplane.node.firewall import dropping_chains
from tests.prerequisites import require


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ("iptables-nft", "chain FORWARD of table ip filter"),
        ("ip6tables-nft", "chain FORWARD of table ip6 filter"),
        ("iptables-legacy", "chain FORWARD of iptables-legacy's filter table"),
    ],
)
def test_it_is_named_while_it_drops(node, backend, tool, name):
    require(find_tool(tool), tool)
    node.run(tool, "-P", "FORWARD", "DROP")
    assert dropping_chains() == [name]
    node.run(tool, "-P", "FORWARD", "ACCEPT")
    assert dropping_chains() == []
