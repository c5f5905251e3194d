"""Faults in how the node or the cluster is set up."""

import json
import sys

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from tests.harness.agents import ON_AN_OLD_KERNEL
from tests.harness.doctor import findings, mend, problems

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def small_lab(in_sandbox):
    """One node on an old kernel, with room for five pods, that leaves Services to kube-proxy."""
    with Lab(1, families=[4], agents=False) as lab:
        (node,) = lab.nodes
        lab.apply(objects.node(node.name, [node.address(4)], ["10.244.1.0/29"]))
        node.start_agent("--no-services", wrapper=ON_AN_OLD_KERNEL)
        yield lab


def test_a_kernel_that_is_too_old_for_ebpf(small_lab):
    (finding,) = findings(small_lab.nodes[0])
    assert finding["check"] == "kernel"
    assert "lacks BPF_MAP_LOOKUP_BATCH" in finding["problem"]
    assert "Upgrade to Linux 5.15" in finding["remedy"]


def test_an_old_kernel_is_named_before_any_agent_has_run(small_lab, tmp_path):
    dpctl = [sys.executable, "-m", "control.dpctl.main", f"--state-dir={tmp_path}"]
    said = small_lab.outside.run(*ON_AN_OLD_KERNEL, *dpctl, "doctor", "--check=kernel", check=False)
    assert "[agent] no agent answers" in said
    assert "[kernel] eBPF is unavailable" in said and "lacks BPF_MAP_LOOKUP_BATCH" in said
    said = small_lab.outside.run("setarch", "--uname-2.6", *dpctl, "doctor", "--check=kernel", check=False)
    assert "[kernel]" not in said and "1 check passed" in said


def test_kube_proxy_is_no_fault_where_it_is_meant_to_run(small_lab):
    (node,) = small_lab.nodes
    node.run("nft", "add table ip kube-proxy; add chain ip kube-proxy services")
    assert problems(node, "kube-proxy", "previous-cni") == []


def test_exhausted_addresses_count_those_that_others_hold(small_lab):
    (node,) = small_lab.nodes
    node.ip(f"address add 10.244.1.{host}/32 dev lo" for host in (4, 5, 6))
    small_lab.add_pod(node, "first")
    assert problems(node, "addresses") == []
    last = small_lab.add_pod(node, "last")
    (problem,) = problems(node, "addresses")
    assert problem.startswith("the pod CIDR 10.244.1.0/29 is full: 5 of 5, 3 of them held by")
    small_lab.remove_pod(last)
    assert problems(node, "addresses") == []


def test_overlapping_ranges(world, publish):
    publish(
        objects.node("twin", ["192.168.77.91"], ["10.244.3.128/25"]),
        objects.node("lan", ["192.168.77.92"], ["192.168.77.192/26"]),
        objects.node("inside", ["fd00:10:244:3::77"], []),
        objects.service("among-pods", ["10.244.1.200"], [{"port": 80}]),
        objects.service("among-nodes", ["fd00:77::99"], [{"port": 80}]),
    )
    assert problems(world.n2, "overlaps") == [
        "pod CIDRs overlap each other: 10.244.3.0/24 of Node n3 and 10.244.3.128/25 of Node twin",
        "pod CIDRs overlap the node's networks: "
        "192.168.77.0/24 of this node and 192.168.77.192/26 of Node lan",
        "pod CIDRs hold addresses of nodes: "
        "fd00:10:244:3::/64 of Node n3 and fd00:10:244:3::77 of Node inside",
        "pod CIDRs hold addresses of Services: "
        "10.244.1.0/24 of Node n1 and 10.244.1.200 of Service default/among-pods",
        "the node's networks hold addresses of Services: "
        "fd00:77::/64 of this node and fd00:77::99 of Service default/among-nodes",
    ]


def test_a_cni_configuration_that_sorts_first(world):
    folder = world.n2.cni_conf_dir
    for name in ("05-cilium.conflist", "10-calico; id.conf", "10-flannel.conflist"):
        (folder / name).write_text('{"type": "other"}')
    found = problems(world.n2, "cni-config")
    mend(world.n2, "cni-config")
    (folder / "10-flannel.conflist").unlink()
    assert [problem.partition(" sorts before")[0] for problem in found] == [
        f"{folder}/05-cilium.conflist",
        f"{folder}/10-calico; id.conf",
    ]


def test_multus_in_front_of_ours_is_no_rival(world):
    multus = world.n2.cni_conf_dir / "00-multus.conf"
    multus.write_text(json.dumps({"type": "multus-shim", "clusterNetwork": "/net.d/10-dataplane.conflist"}))
    found = problems(world.n2, "cni-config")
    multus.unlink()
    assert found == []
