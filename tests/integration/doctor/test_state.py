"""Kernel state that differs from the desired state, and tables that run full."""

from contextlib import closing

import pytest

from control.dpctl.doctor.checks import capacity
from control.lab import objects
from control.lab.traffic import eventually
from dataplane.addresses import parse_address
from dataplane.ebpf.maps import Map
from dataplane.nftables.ruleset.names import TABLE
from tests.harness.doctor import findings, frozen, problems
from tests.harness.world import query

pytestmark = pytest.mark.long


def test_routes_and_the_tunnels_entries(world):
    node = world.n2
    with frozen(node) as look:
        node.ip(
            [
                "route del 10.244.1.0/24",
                "route replace unreachable fd00:10:244:1::/64 proto 219 metric 2190",
                "route add unreachable 10.244.9.0/24 proto 219 metric 2190",
                "neigh del 10.244.3.1 dev dptunnel",
            ]
        )
        assert look("state") == [
            "route entries are left over in the kernel: 10.244.9.0/24",
            "route entries are missing in the kernel: 10.244.1.0/24",
            "route entries are wrong in the kernel: fd00:10:244:1::/64",
            "tunnel neighbour entries are missing in the kernel: 10.244.3.1",
        ]
    eventually(lambda: problems(node, "state") == [])


def test_nftables_services_and_pods(world):
    node = world.n2
    with frozen(node) as look:
        node.run("nft", f"delete table {TABLE}")
        services, pods = look("state")
    assert services.startswith("Service entries are missing") and f"{world.web.ips[4]}:80/TCP" in services
    assert pods == "the nftables table lacks pods' links: eth0 of pod default/remote"
    eventually(lambda: problems(node, "state") == [])


def test_bpf_maps_and_filters_which_a_restart_mends(world):
    node, service, pod = world.n1, world.web.ips[4], world.client.address(6)
    link = query(node, "pods")[0]["link"]
    with frozen(node) as look:
        with closing(Map(node.bpffs_dir, "frontends")) as frontends:
            tcp, udp = ({"address": parse_address(service), "port": 80, "protocol": p} for p in (6, 17))
            frontends.delete(tcp)
            frontends.put(udp, {**frontends.get(udp), "insiders": {"first": 0, "count": 0}})
        with closing(Map(node.bpffs_dir, "pods")) as pods:
            pods.delete(parse_address(pod))
        with closing(Map(node.bpffs_dir, "networks")) as networks:
            networks.delete(next(k for k, _ in networks.items() if str(k["network"]) == "10.244.2.0/24"))
        node.run("tc", "filter", "del", "dev", link, "egress")
        assert look("state") == [
            "BPF map networks entries are missing in the kernel: 10.244.2.0/24",
            f"BPF map pods entries are missing in the kernel: {pod}",
            f"Service entries are missing in the kernel: {service}:80/TCP",
            f"Service entries are wrong in the kernel: {service}:80/UDP",
            f"the datapath is not attached: {link} egress",
        ]
    node.stop_agent()
    node.start_agent()
    assert problems(node, "state") == []


def test_a_pod_that_lost_its_address(world):
    pod = world.lab.add_pod(world.n2, "careless")
    pod.ip([f"address del {pod.address(4)}/32 dev eth0"])
    (problem,) = problems(world.n2, "pods")
    world.lab.remove_pod(pod)
    assert "default/careless" in problem and f"has lost {pod.address(4)}" in problem


def test_a_full_map(world):
    crowd = objects.service("crowd", ["10.96.9.9"], range(1, 40))
    world.lab.apply(crowd)
    try:
        (finding,) = eventually(lambda: [f for f in findings(world.n1, "maps") if "64 of" in f["problem"]])
    finally:
        world.lab.delete(crowd)
    assert finding["problem"] == "the BPF map frontends is full: 64 of 64"
    assert "--max-frontends" in finding["remedy"]
    eventually(lambda: problems(world.n1, "maps") == [])


def test_a_full_conntrack_table(world, monkeypatch):
    # Its limit is the whole machine's, which a test must not lower.
    values = {"netfilter/nf_conntrack_count": "950", "netfilter/nf_conntrack_max": "1000"}
    monkeypatch.setattr(capacity.sysctl, "read", values.get)
    assert problems(world.n2, "maps") == ["the kernel's conntrack table is nearly full: 950 of 1000"]
