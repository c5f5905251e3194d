"""Each check of the storm notices what it is there for."""

import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from ipaddress import ip_address, ip_network

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from dataplane.ebpf.maps import Map
from dataplane.kernel.netfilter import conntrack
from dataplane.state import Protocol
from tests.harness.faults import state
from tests.harness.faults.cluster import PATIENCE
from tests.harness.faults.resource_usage import SLACK_KIB, ResourceUsage
from tests.harness.freezing import paused
from tests.harness.probes import nft_table

pytestmark = pytest.mark.long

FREE_ADDRESS = "10.244.2.250"
POLICY = "inet dataplane_policy"
PLANTED = [
    ("links", "ip link add dpv0 type veth peer name dpv1", "ip link del dpv0"),
    ("addresses", "ip address add 10.9.9.9 dev lo", "ip address del 10.9.9.9/32 dev lo"),
    ("routes", "ip route add fd00:9::/64 dev eth0 proto 219", "ip route del fd00:9::/64"),
    ("rules", "ip rule add to 10.9.9.9 table 9", "ip rule del to 10.9.9.9"),
    ("neighbours", "ip neigh add 10.9.9.9 dev eth0 lladdr 2:0:0:0:0:1", "ip neigh del 10.9.9.9 dev eth0"),
    ("filters", "tc qdisc add dev eth0 clsact", "tc qdisc del dev eth0 clsact"),
    ("sysctls", "echo 7 >/proc/sys/net/ipv4/conf/lo/tag", "echo 0 >/proc/sys/net/ipv4/conf/lo/tag"),
    ("nftables", f"nft add element {POLICY} links {{dpv0}}", f"nft delete element {POLICY} links {{dpv0}}"),
    ("nftables", f"nft add chain {POLICY} leaked", f"nft delete chain {POLICY} leaked"),
    ("files", "touch $STATE/leaked", "rm $STATE/leaked"),
    (
        "assignments",
        f"cp $STATE/ipam.json $STATE/kept; sed -i s/10.244.2.2/{FREE_ADDRESS}/ $STATE/ipam.json",
        "mv $STATE/kept $STATE/ipam.json",
    ),
]
LEAKED_ENTRIES = {
    "pods": {"key": ip_address(FREE_ADDRESS)},
    "frontends": {"key": {"address": ip_address("10.96.9.9"), "port": 9, "protocol": 6}},
    "policy_classes": {"key": {"network": ip_network(FREE_ADDRESS)}, "value": 9},
    "policy_tables": {"key": {"bits": 64, "ruleset": 1 << 30}, "value": 9},
    "policy_rulings": {"key": {"bits": 64, "port_table": 1 << 30}},
    "flow_index": {"key": {"source": ip_address(FREE_ADDRESS)}},
}


@contextmanager
def noticed(storm, backend, part):
    """What the block plants must be a new difference, for which the agent is held still."""
    (node,) = [site.node for site in storm.cluster.sites if site.backend == backend]
    with paused(node.agent), ExitStack() as undoing:
        before = state.read(node, [part])
        yield node, undoing
        assert state.differences(before, state.read(node, [part]))


@pytest.mark.parametrize(("part", "plant", "undo"), PLANTED, ids=[part for part, *_ in PLANTED])
def test_a_leak_on_the_node(storm, part, plant, undo):
    with noticed(storm, "netlink", part) as (node, undoing):
        shell = ("env", f"STATE={node.state_dir}", "sh", "-ec")
        node.run(*shell, plant)
        undoing.callback(node.run, *shell, undo)


@pytest.mark.parametrize("name", LEAKED_ENTRIES)
def test_a_leak_in_a_map(storm, name):
    with noticed(storm, "ebpf", "flows" if name == "flow_index" else "maps") as (node, undoing):
        settings, pinned = (
            undoing.enter_context(closing(Map(node.bpffs_dir, n))) for n in ("settings", name)
        )
        key, value = LEAKED_ENTRIES[name]["key"], LEAKED_ENTRIES[name].get("value", {})
        if name.startswith("policy"):
            key = {**key, "version": settings.get(0)["policy_version"]}
        pinned.put(key, value)
        undoing.callback(pinned.delete, key)


def test_a_flow_of_a_pod_that_has_gone(storm):
    with noticed(storm, "netlink", "flows") as (node, undoing):
        undoing.enter_context(node.entered())
        gone = ip_address(FREE_ADDRESS)
        conntrack.create(Protocol.UDP, [conntrack.FlowTuple(gone.packed, bytes([10, 9, 9, 9]), 9, 9)])
        undoing.callback(conntrack.delete, conntrack.flows_of(gone))


def gather(take, are_enough):
    found = []
    eventually(lambda: found.extend(take()) or are_enough("\n".join(found)), PATIENCE)


def test_every_forbidden_attempt_would_arrive(storm):
    lab, forbidden = storm.cluster.lab, storm.forbidden
    opening = objects.network_policy("opening", ingress=[{}], egress=[{}], policyTypes=["Ingress", "Egress"])
    expected = [f"UDP passed from {attempt}," for attempt in forbidden.attempts]
    expected += [f"TCP passed from {attempt}," for attempt in forbidden.attempts if attempt.is_direct]
    lab.apply(opening)
    gather(forbidden.take_breaches, lambda said: all(each in said for each in expected))
    lab.delete(opening)
    eventually(lambda: not storm.differences(), PATIENCE)
    storm.allowed.wait_for_all()
    forbidden.take_breaches()


def test_a_reset_of_allowed_traffic(storm):
    server = storm.cluster.sites[0].server
    with nft_table(server, "chain in { type filter hook input priority 0; reject; }"):
        gather(storm.allowed.take_failures, lambda said: "held UDP" in said and "dialled TCP" in said)
    with storm.allowed.outage(resets=True):
        pass
    storm.allowed.take_failures()


@pytest.mark.parametrize(
    ("vital", "leak"),
    [
        ("kib", f"b'x' * {2 * SLACK_KIB * 1024}"),
        ("descriptors", "open('/dev/null')"),
        ("threads", "threading.Thread(target=threading.Event().wait, daemon=True).start()"),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_a_leak_in_a_process(vital, leak):
    script = f"import threading; print(); input(); kept = {leak}; print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes) as process:
        looks = []
        for _ in range(2):
            process.stdout.readline()
            looks.append(ResourceUsage.of(process.pid))
            process.stdin.write(b"\n")
    assert [line.split()[0] for line in looks[1].growth_since(looks[0])] == [vital]
