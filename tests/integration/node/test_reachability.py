"""Peers that cannot be reached, or only with small packets, as status and the metrics tell of them."""

from contextlib import ExitStack

import pytest

from control.lab.cluster import Lab
from control.lab.topology import SECOND_UPLINK
from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE, restart, status, wait_until_healthy
from tests.harness.lossy_networks import found, rules, wait_until_found, without_icmp
from tests.harness.prometheus import samples, total

pytestmark = pytest.mark.long

OK = ["ok"] * 2


def faults(node):
    return [total(samples(node, "peer_faults", fault=f)) for f in ("unreachable", "small_mtu")]


def wait_for_problems(node, *beginnings):
    def check():
        assert [line.partition(". ")[0] for line in status(node)["problems"]] == list(beginnings)
        return True

    eventually(check, 2 * PATIENCE)


def test_lasting_faults_become_problems_that_leave_the_node_ready_and_end_with_their_cause(in_sandbox):
    with Lab(nodes=6, far_nodes=[3], agents=False) as lab:
        for node in lab.nodes:
            node.agent_args.append(f"--backend={'ebpf' if node.number == 1 else 'netlink'}")
        lab.start_agents()
        observers, (narrow, dead, quiet) = lab.nodes[:2], lab.nodes[3:]
        for node in observers:
            for peer in lab.nodes[2:]:
                wait_until_found(node, peer, probe=OK)
        quiet.stop_agent()
        switch = lab.topology.switch
        with ExitStack() as stack:
            stack.enter_context(rules(lab.outside, "inet", "forward", "udp dport 8473 drop"))
            black_hole = f"oifname {narrow.name} ether type ip6 meta length > 1400 drop"
            stack.enter_context(rules(switch, "bridge", "forward", black_hole, f"iifname {dead.name} drop"))
            stack.enter_context(without_icmp(quiet))
            for node in observers:
                wait_for_problems(
                    node,
                    "pods on Node n3 are unreachable: the node answers, but not through the tunnel",
                    "pods on Node n5 are unreachable: no probe is answered",
                    "the path MTU to Node n4 is too small: small packets arrive, "
                    "and those of the pods' MTU do not",
                )
                assert status(node)["ready"]
                assert faults(node) == [2, 1]
                assert found(node, narrow, "probe") == ["ok", "small-mtu"]
                assert {*found(node, dead, "path"), *found(node, quiet, "path")} == {"direct"}
        for node in observers:
            wait_until_healthy(node)
            assert faults(node) == [0, 0]


@pytest.fixture(scope="module")
def three(in_sandbox):
    """n1 and n2 share a link, and a router leads to n3."""
    with Lab(far_nodes=[3], agents=False) as lab:
        for node, backend in zip(lab.nodes, ("ebpf", "netlink", "netlink"), strict=True):
            node.agent_args.append(f"--backend={backend}")
        lab.start_agents()
        yield lab


def test_vxlan_notices_a_router_that_would_fragment_the_tunnels_packets(three):
    *near, far = three.nodes
    three.outside.ip([f"link set {SECOND_UPLINK} mtu 1400"])
    try:
        restart(near, "--routing=vxlan")
        for node, peer in (near, near[::-1]):
            wait_until_found(node, far, probe=["small-mtu"] * 2)
            wait_until_found(node, peer, path=["vxlan"] * 2, probe=OK)
    finally:
        three.outside.ip([f"link set {SECOND_UPLINK} mtu 1500"])


@pytest.mark.parametrize("routing", ["direct", "native"])
def test_other_modes_never_switch_but_tell_of_a_network_that_drops_pod_addresses(three, routing):
    near = three.nodes[:2]
    ends = [(node, peer, family) for node, peer in (near, near[::-1]) for family in three.families]
    with ExitStack() as stack:
        for node, peer, family in ends if routing == "native" else ():
            node.ip([f"route add {peer.pod_cidr(family)} via {peer.address(family)}"])
        restart(near, f"--routing={routing}")
        for node, peer in (near, near[::-1]):
            wait_until_found(node, peer, probe=OK)
            assert faults(node) == [routing == "direct", 0]  # it has no route to n3
            stack.callback(three.remove_pod, three.add_pod(node, f"pod-{node.name}"))
            three.topology.switch.drop_foreign_addresses(node)
        stack.callback(three.topology.switch.run, "nft", "delete table netdev cloud")
        restart(near, f"--routing={routing}")
        for node, peer in (near, near[::-1]):
            wait_until_found(node, peer, path=[routing] * 2, probe=["pods-blocked"] * 2)
