"""Real faults make `--backend auto` fall back, and a change of backend keeps pods connected."""

import fcntl
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer
from dataplane.ebpf.load.compilation import find_bcc_python
from tests.harness.agents import (
    ON_AN_OLD_KERNEL,
    PATIENCE,
    OtherRelease,
    http_get,
    is_running,
    problem,
    restart,
    status,
    wait_until_healthy,
    with_mounts,
)
from tests.harness.lab.vpn import open_tun
from tests.harness.node_contents import filters, pins, snapshot, tables
from tests.harness.old_kernel import without_command
from tests.harness.steady import check_both_ways, reached, steady_traffic, untranslated_paths
from tests.harness.world import PORT, World

READS_PAST_THE_PACKET = "int unsafe(struct __sk_buff *skb) { return *(char *)(long)skb->data; }"
CALLS_A_FUTURE_HELPER = "int future(struct __sk_buff *skb) { return ((long (*)(void))9999)(); }"
TUNSETLINK, ARPHRD_INFINIBAND = 0x400454CD, 32


@pytest.fixture(scope="module")
def lab(in_sandbox):
    with Lab(nodes=1, agents=False) as lab, EchoServer(lab.outside, PORT):
        lab.apply(
            objects.service("web", ["10.96.0.80"], [80]),
            objects.endpoint_slice("web", 4, [lab.internet[4]], [PORT]),
        )
        yield lab


@pytest.fixture
def node(lab):
    (node,) = lab.nodes
    yield node
    if is_running(node):
        node.stop_agent(SIGKILL)
    assert node.dpctl("uninstall", *node.folder_flags()).returncode == 0


def bcc_folder():
    where = [find_bcc_python(), "-I", "-c", "import bcc; print(bcc.__path__[0])"]
    return Path(subprocess.run(where, capture_output=True, text=True, check=True).stdout.strip())


@contextmanager
def no_bcc(lab, tmp_path):
    yield with_mounts(lab.nodes[0], ("-t", "tmpfs", "empty", bcc_folder()))


@contextmanager
def broken_header(lab, tmp_path):
    (tmp_path / "ip.h").write_text("#error a broken header\n")
    yield with_mounts(lab.nodes[0], ("--bind", tmp_path / "ip.h", Path("/usr/include/linux/ip.h")))


@contextmanager
def unsafe_program(lab, tmp_path):
    release = OtherRelease(lab.nodes[0], tmp_path)
    release.append(READS_PAST_THE_PACKET)
    yield release.wrapper


@contextmanager
def no_bpffs(lab, tmp_path):
    yield with_mounts(lab.nodes[0], ("-t", "tmpfs", "-o", "ro", "empty", lab.nodes[0].bpffs_dir.parent))


@contextmanager
def no_permission(lab, tmp_path):
    yield ["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"]


@contextmanager
def old_kernel(lab, tmp_path):
    yield ON_AN_OLD_KERNEL


@contextmanager
def no_test_runs(lab, tmp_path):
    yield without_command("PROG_TEST_RUN")


@contextmanager
def unknown_map_type(lab, tmp_path):
    yield without_command("MAP_CREATE")


@contextmanager
def unknown_helper(lab, tmp_path):
    release = OtherRelease(lab.nodes[0], tmp_path)
    release.append(CALLS_A_FUTURE_HELPER)
    yield release.wrapper


@contextmanager
def old_bcc(lab, tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '0.18.0'\n")
    yield with_mounts(lab.nodes[0], ("--bind", tmp_path / "version.py", bcc_folder() / "version.py"))


@contextmanager
def ingress_qdisc(lab, tmp_path):
    (node,) = lab.nodes
    node.run("tc", "qdisc", "add", "dev", "eth0", "ingress")
    yield ()
    node.run("tc", "qdisc", "del", "dev", "eth0", "ingress")


@contextmanager
def infiniband_between_nodes(lab, tmp_path):
    (node,) = lab.nodes
    with os.fdopen(open_tun(node, "ib0"), "rb") as device:
        fcntl.ioctl(device, TUNSETLINK, ARPHRD_INFINIBAND)
        node.ip(["link set ib0 up", "address add 172.31.0.1/24 dev ib0"])
        lab.apply(objects.node(node.name, ["172.31.0.1"], [node.pod_cidr(4)]))
        yield ()
        lab.apply(node.manifest())


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (no_bcc, "no-bcc", "apt-get install python3-bpfcc"),
        (broken_header, "compiler", "a broken header"),
        (unsafe_program, "verifier", "unsafe"),
        (no_bpffs, "no-bpffs", "no BPF file system"),
        (no_permission, "no-permission", "CAP_SYS_ADMIN"),
        (old_kernel, "old-kernel", "lacks BPF_MAP_LOOKUP_BATCH"),
        (no_test_runs, "old-kernel", "lacks BPF_PROG_TEST_RUN"),
        (unknown_map_type, "old-kernel", "lacks the type or the flags of the BPF map"),
        (unknown_helper, "old-kernel", "lacks the BPF helper unknown#9999"),
        (old_bcc, "compiler", "bcc 0.18.0 is too old: the programs need bcc 0.25"),
        (ingress_qdisc, "attach", "eth0 has an ingress qdisc"),
        (infiniband_between_nodes, "link-type", "ib0 leads to the other nodes"),
    ],
    ids=lambda value: value.__name__ if callable(value) else value.split()[0],
)
def test_auto_falls_back_says_why_and_leaves_nothing(lab, node, tmp_path, fault, cause, words):
    said_before = node.agent_log()
    with fault(lab, tmp_path) as wrapper:
        node.start_agent(wrapper=wrapper)
        found, (_, metrics) = status(node), http_get(node, "/metrics")
        assert (found["backend"], found["problems"]) == ("netlink", []) and words in found["fallbackReason"]
        assert found["fallbackReason"] in node.agent_log().removeprefix(said_before)
        assert f'dataplane_backend_fallback_info{{cause="{cause}"}} 1' in metrics
        assert 'dataplane_backend_info{backend="netlink"} 1' in metrics
        assert (pins(node), filters(node)) == ([], {})
        assert reached(node, "10.96.0.80", 80).server == "outside"


@pytest.mark.long
def test_the_kernels_number_decides_nothing(node):
    def summary(*wrapper):
        restart([node], wrapper=wrapper)
        assert reached(node, "10.96.0.80", 80).server == "outside"
        return status(node)["backend"], bool(status(node).get("mapMemoryBytes"))

    assert summary("setarch", "--uname-2.6") == summary()
    assert status(node)["backend"] == "ebpf"


def test_ebpf_on_demand_fails_and_leaves_the_fallback_running(node):
    node.start_agent("--backend=netlink")
    node.stop_agent()
    before = snapshot(node)
    node.start_agent("--backend=ebpf", wrapper=ON_AN_OLD_KERNEL, wait=False)
    assert node.agent.wait(PATIENCE) == 1
    assert "--backend ebpf: the kernel lacks" in node.agent_log().splitlines()[-1]
    assert snapshot(node) == before


@pytest.mark.long
def test_a_node_is_not_offered_to_the_runtime_before_it_has_a_pod_cidr(lab, node):
    lab.delete(node.manifest())
    node.start_agent("--backend=netlink", wait=False)
    assert "--node-name" in problem(node, "there is no Node n1")
    lab.apply(objects.node(node.name, [node.address(4)], []))
    assert "--allocate-node-cidrs" in problem(node, "has no pod CIDR")
    assert reached(node, "10.96.0.80", 80).server == "outside"
    assert not node.is_ready() and not list(node.cni_conf_dir.iterdir())
    lab.apply(node.manifest())
    wait_until_healthy(node)
    assert list(node.cni_conf_dir.iterdir())


@pytest.mark.long
def test_a_change_of_backend_keeps_pods_connected_and_leaves_nothing_of_the_other(in_sandbox):
    def own_sysctls(node):
        return {name: value for name, value in snapshot(node)["sysctls"].items() if "/dpv" not in name}

    with World(("ebpf", "netlink"), "--routing=vxlan") as world:
        world.service(world.remote)  # node ports on 127.0.0.1 need a sysctl
        under_ebpf, under_netlink = map(own_sysctls, world.nodes)
        # The kernel stops a link's queue for a moment whenever clsact comes or goes, which costs datagrams.
        with steady_traffic(untranslated_paths(world), ["tcp"]):
            restart([world.n1], "--backend=netlink")
            restart([world.n2], "--backend=auto")
        assert [status(node)["backend"] for node in world.nodes] == ["netlink", "ebpf"]
        assert (pins(world.n1), filters(world.n1), tables(world.n2)) == ([], {}, [])
        assert "clsact" not in world.n1.run("tc", "qdisc")
        assert (own_sysctls(world.n1), own_sysctls(world.n2)) == (under_netlink, under_ebpf)
        check_both_ways(world)
