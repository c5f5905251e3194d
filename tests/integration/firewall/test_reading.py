"""Rules that the real programs wrote, read back from the kernel."""

from dataplane.node.firewall import legacy, nft
from dataplane.node.firewall.rules import KeyRange, NetfilterHook, RuleVerdict, VerdictCode

RAW_RULES = """*raw
:PREROUTING DROP [0:0]
:blocklist - [0:0]
:empty - [0:0]
-A PREROUTING -i eth0 -j blocklist
-A PREROUTING -p udp
-A PREROUTING -g empty
-A blocklist -m comment --comment why -j CT --notrack
-A blocklist -j RETURN
COMMIT
"""


def test_both_kinds_of_iptables_read_alike(host, iptables, family):
    host.run(f"{iptables}-restore", stdin=RAW_RULES)
    (chain,) = [
        each for each in nft.base_chains() + legacy.base_chains() if each.hook is NetfilterHook.PREROUTING
    ]
    table = chain.table
    assert (table.name, chain.name, chain.priority, chain.policy) == (
        "raw",
        "PREROUTING",
        -300,
        VerdictCode.DROP,
    )
    assert chain.sees(family) and not chain.sees(10 - family)
    assert table.is_legacy == iptables.endswith("legacy")
    rules = table.rules(chain.name)
    jumps = [RuleVerdict(VerdictCode.JUMP, "blocklist"), None, RuleVerdict(VerdictCode.GOTO, "empty")]
    assert [rule[-1].verdict for rule in rules] == jumps
    assert [each.value(3).rstrip(b"\0") for each in rules[0] if each.name == "cmp"] == [b"eth0"]
    untrack, leave = table.rules("blocklist")
    assert (untrack[-1].extension, leave[-1].verdict) == ("CT", RuleVerdict(VerdictCode.RETURN))
    assert table.rules("empty") == []


def test_reading_makes_no_legacy_table(host):
    assert legacy.base_chains() == []
    assert [legacy.table_names(family) for family in legacy.FAMILIES] == [[], []]


def test_only_chains_that_ip_packets_pass_count(host):
    chain = "chain gate { type filter hook input priority 7; }; chain other {};"
    host.run("nft", f"table inet on {{ {chain} }}; table bridge frames {{ {chain} }}")
    host.run("nft", f"table inet off {{ flags dormant; {chain} }}")
    assert [(each.table.name, each.name, each.priority) for each in nft.base_chains()] == [("on", "gate", 7)]


def test_intervals_and_verdict_maps(host):
    ports = "set ports { type inet_service; flags interval; elements = { 1-2, 3, 256-65535 }; }"
    verdicts = "map verdicts { type inet_service : verdict; elements = { 1 : jump gate2 }; }"
    chains = "chain gate { type filter hook input priority 0; }; chain gate2 {}"
    host.run("nft", f"table inet wall {{ {chains}; {ports}; {verdicts}; }}")
    table = nft.base_chains()[0].table
    assert table.elements("ports") == [
        KeyRange(b"\0\1", b"\0\2"),
        KeyRange(b"\0\3", b"\0\3"),
        KeyRange(b"\1\0", b"\xff\xff"),
    ]
    assert table.elements("verdicts") == [KeyRange(b"\0\1", b"\0\1", RuleVerdict(VerdictCode.JUMP, "gate2"))]
