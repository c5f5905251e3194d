"""Whether a port is open, by the agent's reading of the rules and by a real connection."""

import socket
from ipaddress import ip_address

import pytest

from control.lab.host import Host
from dataplane.node.firewall import nft
from dataplane.node.firewall.check import ChainReader
from dataplane.node.firewall.needs import HealthPort, health_blockages

PORT = 31000
WORDS = {
    4: {
        "node": "192.168.77.11",
        "lan": "192.168.77.0/24",
        "pods": "10.244.0.0/16",
        "lo": "127.0.0.0/8",
        "ip": "ip",
    },
    6: {"node": "fd00:77::11", "lan": "fd00:77::/64", "pods": "fd00:10:244::/48", "lo": "::1", "ip": "ip6"},
}
BALANCER = {4: "192.168.77.1", 6: "fd00:77::1"}
INSIDE = [ip_address("10.244.1.1"), ip_address("fd00:10:244:1::1")]

# After each of these, all else is dropped.
IPTABLES_OPEN = [
    "-A INPUT -p tcp --dport 31000 -j ACCEPT",
    "-A INPUT -p tcp -m multiport --dports 22,30000:32767 -m comment --comment x -j ACCEPT",
    "-A INPUT -p tcp ! --dport 22 --syn -m state --state NEW -j ACCEPT",
    "-A INPUT -s {lan} -d {node} -i eth+ -j ACCEPT",
    "-A INPUT ! -i docker0 -m addrtype --dst-type LOCAL -m pkttype --pkt-type unicast -j ACCEPT",
    "-A INPUT -m limit --limit 100/s -j ACCEPT",
    "-A INPUT -m iprange --dst-range {node}-{node} -j ACCEPT",
    "-A INPUT -j MARK --set-mark 1; -A INPUT -m mark --mark 1 -j ACCEPT",
    "-A INPUT -j inner; -A INPUT -j ACCEPT; -A inner -p tcp -j RETURN; -A inner -j DROP",
]
IPTABLES_CLOSED = [
    "-A INPUT -i lo -j ACCEPT; -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
    "-A INPUT -p udp --dport 31000 -j ACCEPT; -A INPUT -p tcp --sport 53 -j ACCEPT",
    "-A INPUT -p tcp -m multiport --dports 22,30000:30999,31001:32767 -j ACCEPT",
    "-A INPUT -p tcp -m multiport ! --dports 22,31000 -j ACCEPT; -A INPUT -p tcp ! --syn -j ACCEPT",
    "-A INPUT -s {pods} -j ACCEPT; -A INPUT -s {lo} -j ACCEPT; -A INPUT ! -d {node} -j ACCEPT",
    "-A INPUT -i eth1 -j ACCEPT; -A INPUT -i eth -j ACCEPT; -A INPUT -m mark --mark 1 -j ACCEPT",
    "-A INPUT -m addrtype --dst-type MULTICAST -j ACCEPT; -A INPUT -m pkttype --pkt-type broadcast -j ACCEPT",
    "-A INPUT -m iprange ! --dst-range {node}-{node} -j ACCEPT",
    "-A INPUT -j inner; -A INPUT -j ACCEPT; -A inner -m limit --limit 1/s -j LOG; -A inner -j REJECT",
    "-A INPUT -g inner; -A INPUT -j ACCEPT; -A inner -p udp -j ACCEPT",
]
NFT_OPEN = [
    "tcp dport {{ 22, 30000-32767 }} ct state new accept",
    "tcp dport 31000-31001 {ip} saddr {{ {pods}, {lan} }} accept",
    "tcp dport > 1024 tcp dport != 22 iif eth0 fib daddr type local accept",
    "meta l4proto . th dport {{ tcp . 31000, udp . 53 }} accept",
    "{ip} saddr . tcp dport {{ {lan} . 30000-32767 }} accept",
    'iifname vmap {{ "lo" : drop, "eth*" : jump inner }}',
    "ct state vmap {{ established : accept, invalid : drop }}; tcp flags syn / syn,ack goto inner",
    "tcp dport vmap {{ 22 : drop, * : accept }}",
    "tcp dport != {{ 22, 23 }} counter accept",
]
NFT_CLOSED = [
    "ct state established,related accept; iif lo accept; ct status dnat accept",
    "tcp dport {{ 22, 30000-30999, 31001-65535 }} accept; udp dport 31000 accept",
    "tcp dport < 31000 accept; tcp dport >= 31001 accept; tcp dport != 30000-32767 accept",
    "meta l4proto . th dport {{ udp . 31000, tcp . 53 }} accept",
    "{ip} saddr . tcp dport {{ {lan} . 1-1024 }} accept",
    'iifname vmap {{ "lo" : accept, "eth1" : jump inner }}',
    "{ip} saddr {pods} goto inner; fib daddr type multicast accept; meta pkttype broadcast accept",
    "tcp dport vmap {{ 22 : accept, * : drop }}; accept",
    "log; reject; accept",
]


@pytest.fixture
def balancer(host, tmp_path):
    other = Host("balancer", tmp_path / "balancer")
    host.ip([f"link add eth0 up address 02:00:00:00:00:11 type veth peer eth0 netns {other.namespace}"])
    other.ip(["link set eth0 up address 02:00:00:00:00:01"])
    for family, length in ((4, "24"), (6, "64 nodad")):
        ends = WORDS[family]["node"], BALANCER[family]
        for end, own, far, mac in ((host, *ends, "01"), (other, *ends[::-1], "11")):
            end.ip(
                [
                    f"address add dev eth0 {own}/{length}",
                    f"neighbour add {far} lladdr 02:00:00:00:00:{mac} dev eth0",
                ]
            )
    with socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True):
        yield other
    other.destroy()


def blockages(family, *ports):
    address = ip_address(WORDS[family]["node"])
    needed = [HealthPort(address, port) for port in ports or [PORT]]
    return list(health_blockages(ChainReader().read(), needed, INSIDE))


def connects(balancer, family, patience):
    with balancer.socket(family, socket.SOCK_STREAM) as client:
        client.settimeout(patience)
        return client.connect_ex((WORDS[family]["node"], PORT)) == 0


def check(host, balancer, family, rules, is_open):
    found = blockages(family)
    assert connects(balancer, family, 5 if is_open else 0.02) == is_open, rules
    assert len(found) == (not is_open), rules
    for blockage in found:
        host.run("sh", "-c", blockage.command)
        assert connects(balancer, family, 5) and not blockages(family), (rules, blockage)


def test_rules_of_iptables(host, balancer, iptables, family):
    for rules in IPTABLES_OPEN + IPTABLES_CLOSED:
        lines = ["*filter", ":INPUT DROP [0:0]", ":inner - [0:0]", *rules.split("; "), "COMMIT", ""]
        host.run(f"{iptables}-restore", stdin="\n".join(lines).format(**WORDS[family]))
        check(host, balancer, family, rules, rules in IPTABLES_OPEN)


def test_rules_of_nft(host, balancer, family):
    for rules in NFT_OPEN + NFT_CLOSED:
        filled = rules.format(**WORDS[family])
        gate = f"chain gate {{ type filter hook input priority 0; policy drop; {filled}; }}"
        host.run("nft", f"flush ruleset; table inet wall {{ chain inner {{ accept; }}; {gate}; }}")
        check(host, balancer, family, rules, rules in NFT_OPEN)


@pytest.mark.parametrize(
    ("before", "rule", "is_open"),
    [
        ("meta mark set 1", "meta mark 1 accept", True),
        ("notrack", "ct state untracked accept", True),
        ("notrack", "ct state new accept", False),
    ],
)
def test_rules_before_routing_count(host, balancer, before, rule, is_open):
    early = f"chain early {{ type filter hook prerouting priority raw; {before}; }}"
    gate = f"chain gate {{ type filter hook input priority 0; {rule}; drop; }}"
    host.run("nft", f"table inet wall {{ {early}; {gate}; }}")
    check(host, balancer, 4, rule, is_open)


def test_the_chain_the_ports_and_the_command_are_named(host, balancer):
    host.run("iptables-legacy", "-N", "last")
    host.run("iptables-legacy", "-A", "last", "-p", "tcp", "!", "--dport", "30005", "-j", "REJECT")
    host.run("iptables-legacy", "-A", "INPUT", "-j", "last")
    (found,) = blockages(4, 10256, *range(30000, 30020))
    assert found.line == (
        "the firewall's chain INPUT of iptables-legacy's filter table drops, by a rule in last, load "
        "balancers' health checks to TCP port 10256, 30000, 30001, 30002 and 16 more; to accept them, run: "
        "iptables-legacy -I INPUT -p tcp -m multiport --dports 10256,30000:30019 -j ACCEPT"
    )
    assert blockages(6) == []


def test_a_name_that_is_not_plain_gets_into_no_command(host, balancer):
    chain = '{"family": "ip", "table": "a\'; id", "name": "c", "type": "filter", "hook": "input", "prio": 0'
    table = '{"table": {"family": "ip", "name": "a\'; id"}}'
    host.run(
        "nft", "-j", "-f", "-", stdin=f'{{"nftables": [{table}, {{"chain": {chain}, "policy": "drop"}}}}]}}'
    )
    (found,) = blockages(4)
    assert found.command is None and "a'; id" in found.line


def test_chains_are_listed_again_only_after_a_change(host, monkeypatch):
    host.run("iptables-nft", "-P", "INPUT", "DROP")
    reader, listings, real = ChainReader(), [], nft.base_chains
    monkeypatch.setattr(nft, "base_chains", lambda: listings.append(None) or real())
    assert reader.read() == reader.read() and len(listings) == 1
    host.run("iptables-nft", "-P", "FORWARD", "DROP")
    assert "FORWARD" in [chain.name for chain in reader.read()]
