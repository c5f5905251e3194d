"""What others have put into the kernel, and the commands that remove it."""

import shutil

import pytest

from control.dpctl.doctor.checks import other_networks
from control.lab.cluster import Lab
from tests.harness.doctor import findings, mend, problems
from tests.harness.prerequisites import require

pytestmark = pytest.mark.long

NAT_RULES = """*nat
:KUBE-SERVICES - [0:0]
:KUBE-SVC-NPX46M4PTMTKRN6Y - [0:0]
:KUBE-KUBELET-CANARY - [0:0]
:FLANNEL-POSTRTG - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -p tcp --dport 443 -j KUBE-SVC-NPX46M4PTMTKRN6Y
-A POSTROUTING -j FLANNEL-POSTRTG
-A POSTROUTING -o docker0 -j RETURN
COMMIT
"""


@pytest.fixture(params=["iptables-nft", "ip6tables-nft", "iptables-legacy"])
def iptables(request):
    require(shutil.which(request.param), "the package iptables")
    return request.param


def test_iptables_rules_go_and_those_of_others_stay(world, iptables):
    node = world.n2
    node.run(f"{iptables}-restore", stdin=NAT_RULES)
    assert problems(node, "kube-proxy", "previous-cni") == [
        f"kube-proxy has rules in {iptables}: KUBE-SERVICES, KUBE-SVC-NPX46M4PTMTKRN6Y",
        f"flannel has rules in {iptables}: FLANNEL-POSTRTG",
    ]
    mend(node, "kube-proxy")
    mend(node, "previous-cni")
    left = node.run(iptables, "-t", "nat", "-S").splitlines()
    assert [line for line in left if not line.startswith("-P")] == [
        "-N KUBE-KUBELET-CANARY",
        "-A POSTROUTING -o docker0 -j RETURN",
    ]


def test_kube_proxys_nftables_table(world):
    world.n1.run("nft", "add table ip6 kube-proxy; add chain ip6 kube-proxy services")
    assert problems(world.n1, "kube-proxy") == ["kube-proxy has rules in the nftables table ip6 kube-proxy"]
    mend(world.n1, "kube-proxy")


def test_kube_proxys_ipvs(world, monkeypatch, tmp_path):
    node, table = world.n2, tmp_path / "ip_vs"  # not every kernel has IPVS
    table.write_text("Prot LocalAddress:Port Scheduler\nTCP  0A600001:01BB rr\n  -> C0A84D01:192B Masq 1\n")
    with monkeypatch.context() as patch:
        patch.setattr(other_networks, "_IPVS_SERVICES", table)
        assert findings(node, "kube-proxy") == []
        node.ip(["link add kube-ipvs0 type bridge"])
        (finding,) = findings(node, "kube-proxy")
    assert finding["problem"] == "kube-proxy has the link kube-ipvs0 and 1 IPVS virtual server(s)"
    assert finding["command"].startswith("ipvsadm --clear && ")
    mend(node, "kube-proxy")


def test_links_of_a_previous_cni(world):
    world.n2.ip(["link add cni0 type bridge", "link add flannel.1 type vxlan id 1 dstport 8472"])
    assert problems(world.n2, "previous-cni") == [
        "flannel has left the link flannel.1",
        "the bridge plugin has left the link cni0",
    ]
    mend(world.n2, "previous-cni")


def test_routes_and_routing_rules_of_a_previous_cni(bare_node):
    node = bare_node
    node.ip(["link add tunl0 up type bridge"])  # not every kernel has IPIP
    left = [
        "blackhole 10.1.0.0/26 proto 80",
        "blackhole fd00:1::/122 proto 80",
        "10.2.0.0/26 dev tunl0 proto bird",
    ]
    node.ip(f"route add {route}" for route in [*left, "10.3.0.0/16 dev eth0 proto bird"])
    node.ip(["rule add pref 9 fwmark 0x200/0xf00 table 2004", "rule add pref 20 fwmark 1 table 7"])
    node.run("ip", "-6", "rule", "add", "pref", "10", "fwmark", "0xa00/0xf00", "table", "2005")
    assert problems(node, "previous-cni") == [
        "Calico has left routes to 10.1.0.0/26",
        "Calico has left routes to fd00:1::/122",
        "Calico has left routes to 10.2.0.0/26",
        "Cilium has left a routing rule that leads to table 2004",
        "Cilium has left a routing rule that leads to table 2005",
    ]
    mend(node, "previous-cni")
    assert "10.3.0.0/16" in node.run("ip", "route") and "lookup 7" in node.run("ip", "rule")


def test_pods_and_bpf_pins_of_a_previous_cni(world):
    node, bpffs = world.n1, world.n1.bpffs_dir.parent
    for name in ("cilium/socketlb", "tc/globals/cali_v4_ct3", "tc/globals/another"):
        (bpffs / name).mkdir(parents=True)
    node.ip(["link add cali0123456789a type veth peer lxc0123456789ab", "link add lxcbr0 type bridge"])
    found = problems(node, "previous-cni")
    node.ip(["link del cali0123456789a", "link del lxcbr0"])
    for name in ("cilium", "tc"):
        shutil.rmtree(bpffs / name)
    assert [each.rpartition(" ")[2] for each in found] == [
        "cali0123456789a",
        f"{bpffs}/tc/globals/cali_v4_ct3",
        "lxc0123456789ab",
        f"{bpffs}/cilium/socketlb",
    ]


def test_routes_that_hide_ours(world):
    node, via = world.n2, world.outside.addresses
    harmless = [f"10.244.0.0/16 via {via[4]}", f"10.244.3.0/24 via {via[4]} metric 5000"]
    hiding = [f"10.244.1.0/24 via {via[4]}", "blackhole 10.244.3.64/26", f"fd00:10:244:3::/64 via {via[6]}"]
    node.ip(f"route add {route}" for route in (*harmless, *hiding))
    assert [each.rpartition(" ")[2] for each in problems(node, "hidden-routes")] == [
        "10.244.1.0/24",
        "10.244.3.0/24",
        "fd00:10:244:3::/64",
    ]
    mend(node, "hidden-routes")
    node.ip(f"route del {route}" for route in harmless)
    assert world.n1.address(4) in node.run("ip", "route", "get", "10.244.1.9")


@pytest.fixture(scope="module")
def bare_node(in_sandbox):
    with Lab(1, agents=False) as lab:
        yield lab.nodes[0]


def test_a_forward_policy_is_named_before_any_agent_has_run(bare_node, iptables):
    bare_node.run(iptables, "-P", "FORWARD", "DROP")
    (found,) = problems(bare_node, "forward-drop")
    bare_node.run(iptables, "-P", "FORWARD", "ACCEPT")
    assert "chain FORWARD of " in found and "by its policy" in found
    assert problems(bare_node, "forward-drop") == []
