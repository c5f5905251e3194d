"""Traffic while the node changes underneath it."""

import shutil
from signal import SIGKILL

import pytest

from control.lab.traffic import Connection, ask, eventually
from tests.harness.probes import SILENCE
from tests.harness.world import PORT, World, query

pytestmark = pytest.mark.long


def test_masquerade_follows_the_nodes_links_and_addresses(backend):
    with World([backend] * 2, families=(4,)) as world:
        node, address = world.n1, world.internet[4]
        with Connection(world.client, address, PORT, "udp") as flow:
            assert flow.ask().source == node.address(4)
            flow.socket.settimeout(SILENCE)
            node.ip(
                [
                    "link add link eth0 name stacked up type macvlan",
                    "address add 192.168.77.50/32 dev stacked",
                ]
            )
            node.set_sysctls({"ipv4/conf/all/arp_ignore": "1", "ipv4/conf/all/rp_filter": "2"})
            eventually(lambda: "stacked" in query(node, "status")["uplinks"])
            node.ip([f"route add {address} via {world.outside.address(4)} dev stacked onlink"])
            eventually(lambda: ask(world.client, address, PORT, timeout=SILENCE).source == "192.168.77.50")
            node.ip(["address add 192.168.77.51/32 dev stacked", "address del 192.168.77.50/32 dev stacked"])
            eventually(lambda: flow.ask().source == "192.168.77.51")


@pytest.mark.usefixtures("in_sandbox")
def test_lost_pins_come_back_and_never_cut_the_node_off():
    with World(["ebpf"] * 2) as world:
        node, service = world.n1, world.service(world.remote)
        with Connection(world.client, service.ips[4], 80) as connection:
            before = {path.relative_to(node.bpffs_dir) for path in node.bpffs_dir.rglob("*")}
            node.bpffs_dir.rename(node.bpffs_dir.with_name("lost"))
            shutil.rmtree(node.bpffs_dir.with_name("lost"))
            assert ask(world.client, service.ips[6], 80).server == "remote"
            eventually(
                lambda: {path.relative_to(node.bpffs_dir) for path in node.bpffs_dir.rglob("*")} == before
            )
            node.stop_agent(SIGKILL)
            node.start_agent()
            assert connection.ask().server == "remote"

        node.stop_agent(SIGKILL)
        shutil.rmtree(node.bpffs_dir / "programs")
        eventually(lambda: ask(world.outside, node.address(4), PORT).server and _stages_are_gone(node))
        assert ask(world.outside, node.address(6), PORT).server == "n1"


def _stages_are_gone(node):
    return next(
        entry["value"] for entry in node.dpctl_json("map", "dump", "drops") if entry["key"] == "internal"
    )
