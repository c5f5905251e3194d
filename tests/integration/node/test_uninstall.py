"""`dpctl uninstall` leaves a node as it was."""

import json
from contextlib import ExitStack

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import run
from control.lab.traffic import EchoServer, ask, eventually
from tests.harness.agents import PATIENCE, uninstall
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lab.incumbent import install_ptp, route_and_masquerade
from tests.harness.lab.kube_proxy import KubeProxy
from tests.harness.lab.shapes import shapes_named
from tests.harness.node_contents import snapshot
from tests.harness.steady import reached
from tests.harness.world import PORT

IPS = {4: "10.96.0.80", 6: "fd00:10:96::80"}


def everything(node):
    files = sorted(path for path in node.directory.rglob("*") if path.suffix not in (".log", ".debug"))
    mounts = [line for line in run("mount").splitlines() if str(node.directory) in line]
    return {**snapshot(node), "files": files, "mounts": mounts}


def add_old_bridge(node):
    """As the bridge plugin leaves one, so that the agent must answer for its pods there."""
    node.ip(
        [
            "link add cni0 up type bridge",
            f"address add 10.244.{node.number}.1/24 dev cni0",
            f"address add fd00:10:244:{node.number}::1/64 dev cni0 nodad",
        ]
    )


def check_service(lab, suffix):
    """Returns the pods that it made."""
    pods = [lab.add_pod(node, f"{node.name}-{suffix}", labels={"app": node.name}) for node in lab.nodes]
    with EchoServer(pods[1], PORT), EchoServer(lab.outside, PORT):
        for family, ip in IPS.items():
            answer = eventually(lambda ip=ip: ask(pods[0], ip, 80, timeout=0.5), PATIENCE)
            assert answer[:2] == (pods[1].name, pods[0].address(family))
            for pod in pods:
                assert reached(pod, lab.internet[family]).source == pod.node.address(family)
    return pods


@pytest.mark.long
def test_nodes_are_as_before_and_then_run_ptp_and_kube_proxy(kubernetes):
    with (
        ApiLab(nodes=2, agents=False, agent_args=["--routing=vxlan"]) as lab,
        ExitStack() as stack,
    ):
        ebpf, netlink = lab.nodes
        run("umount", ebpf.bpffs_dir.parent)  # so that the agent mounts a bpffs
        ebpf.agent_args += ["--backend=ebpf", "--xdp=auto"]
        netlink.agent_args += ["--backend=netlink"]
        (netlink.cni_bin_dir / "loopback").write_text("the node's own")
        for node in lab.nodes:
            add_old_bridge(node)
        before = list(map(everything, lab.nodes))
        ports = [{"port": 80, "targetPort": PORT}]
        lab.apply(objects.service("web", list(IPS.values()), ports, selector={"app": "n2"}, type="NodePort"))
        lab.start_agents()
        pods = check_service(lab, "ours")

        for node, pod, as_it_was in zip(lab.nodes, pods, before, strict=True):
            refused = uninstall(node)
            assert refused.returncode == 1 and "an agent runs" in refused.stderr
            node.stop_agent()
            installed = everything(node)
            refused = uninstall(node)
            assert refused.returncode == 1 and f"default/{pod.name}" in refused.stderr
            plan = json.loads(uninstall(node, "--dry-run", "-o", "json").stdout)
            assert plan["items"][0]["name"].endswith(".conflist") and len(plan["obstacles"]) == 1
            assert everything(node) == installed

            done = uninstall(node, "--force", "-o", "json")
            assert (done.returncode, json.loads(done.stdout)["items"]) == (0, plan["items"])
            assert everything(node) == as_it_was
            forwarding = ("/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding")
            assert node.run("cat", *forwarding).split() == ["1", "1"]
            assert uninstall(node, f"--bpffs-dir={node.bpffs_dir}").stdout == "Nothing is left to remove.\n"
            lab.delete(pod.manifest())

        for node in lab.nodes:
            node.ip(["link del cni0"])
            install_ptp(node)
            route_and_masquerade(lab, node)
            stack.enter_context(KubeProxy(node, lab.control_plane.kubeconfig))
        check_service(lab, "theirs")


def test_a_bridged_node_with_rules_of_its_own_is_as_before(backend):
    with Lab(
        nodes=1, agents=False, agent_args=[f"--backend={backend}"], shapes=shapes_named("bridge", "blocklist")
    ) as lab:
        (node,) = lab.nodes
        before = snapshot(node)
        lab.apply(
            objects.service("web", list(IPS.values()), [80], externalIPs=["192.168.77.200", "fd00:77::200"])
        )
        lab.start_agents()
        node.stop_agent()
        done = uninstall(node, "-o", "json")
        removed = {item["name"] for item in json.loads(done.stdout)["items"]}
        assert removed >= ({"dpvdetour", "219"} if backend == "ebpf" else {"inet dataplane_bridges"})
        assert (done.returncode, snapshot(node)) == (0, before)


@pytest.mark.long
def test_what_others_keep_in_the_same_places_stays(in_sandbox):
    with Lab(nodes=1, agent_args=["--backend=netlink"]) as lab:
        (node,) = lab.nodes
        node.stop_agent()
        node.bpffs_dir.mkdir()
        theirs = [node.bpffs_dir / "tc", node.state_dir / "notes", node.cni_conf_dir / "multus.d"]
        for folder in theirs:
            folder.mkdir()
        node.set_sysctls({"ipv6/conf/eth0/accept_ra": "0"})
        node.ip(["route add 10.244.9.0/24 via 192.168.77.1 metric 2190"])
        assert uninstall(node).returncode == 0
        assert [[*folder.parent.iterdir()] for folder in theirs] == [[folder] for folder in theirs]
        assert "Nothing is left" in uninstall(node, f"--bpffs-dir={node.bpffs_dir}").stdout
        assert node.run("cat", "/proc/sys/net/ipv6/conf/eth0/accept_ra") == "0\n"
        assert "10.244.9.0/24" in node.run("ip", "route")
