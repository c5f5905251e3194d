"""nft up to 1.1.1 crashes on sets that a later one has made. Ours may be either, and so may others'."""

import os
import random
import shlex
import signal
import subprocess
from dataclasses import replace
from functools import partial
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
from pyroute2 import IPRoute

from control.lab import example, objects
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask, eventually
from dataplane.ebpf.coexistence import kube_proxy_bypass
from dataplane.ebpf.coexistence.detour import Detour
from dataplane.kernel.links import index_of
from dataplane.limits import Limits
from dataplane.nftables import removal
from dataplane.policy.secondary.pod_rules import AlwaysAllowed
from dataplane.policy.secondary.pod_table import PodTable
from dataplane.policy_state import PolicyState, Subject
from dataplane.state import LocalNode, Uplink
from tests.harness.agents import uninstall
from tests.harness.checkout import CHECKOUT
from tests.harness.doctor import unpack
from tests.harness.nftables.generators import random_changes, random_frontend
from tests.harness.nftables.rules import CLOSED, FRIENDS, changes, joining, only, ports
from tests.harness.nftables.values import SERVICE, WEB, key, pod_port
from tests.harness.prerequisites import require

pytestmark = pytest.mark.long

TOOLS = CHECKOUT / ".tools" / "nft"
OLD, NEW = TOOLS / "bookworm" / "nft", TOOLS / "trixie" / "nft"
FOREIGN = Path(__file__).with_name("foreign.nft")
FOREIGN_TABLES = {"ip kube-proxy", "inet firewalld", "ip6 dataplane"}


@pytest.fixture(autouse=True)
def both_versions():
    require(OLD.exists() and NEW.exists(), "two versions of nft: run scripts/install-test-nft")


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Puts an nft on PATH. Gives a reader of its exit statuses, since a retry could hide a crash."""

    def use(nft):
        (folder := tmp_path / nft.parent.name).mkdir()
        statuses = folder / "statuses"
        run, note = shlex.quote(str(nft)), shlex.quote(str(statuses))
        (folder / "nft").write_text(
            f'#!/bin/sh\n{run} "$@"\nstatus=$?\necho $status >>{note}\nexit $status\n'
        )
        (folder / "nft").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        return lambda: set(map(int, statuses.read_text().split()))

    return use


def tables(host, nft):
    lines = host.run(nft, "list ruleset").splitlines()
    return {" ".join(line.split()[1:3]) for line in lines if line.startswith("table ")}


def write_services(start, problems):
    chance, backend = random.Random(1), start(WEB)
    backend.activate()
    backend.add_pod(pod_port("wire", "10.244.1.2", "fd00:10:244:1::2"))
    for _ in range(6):
        wanted = {key(SERVICE[family]): random_frontend(chance, family) for family in (4, 6)}
        backend.update_frontends(wanted)
        assert backend.read_frontends() == wanted


def write_masquerade(start, problems):
    backend = start()
    own, other = (
        tuple(map(ip_address, each)) for each in (("192.0.2.1", "fd00::1"), ("192.0.2.2", "fd00::2"))
    )
    bridge = Uplink("eth0", index_of("eth0"), "02:00:00:00:00:01", 1500, own, is_bridge=True)
    for networks in (("0.0.0.0/0", "::/0"), ("198.18.0.0/15", "2001:db8::/32")):
        link = replace(bridge, route_sources=tuple(zip(map(ip_network, networks), other, strict=True)))
        backend.set_node(LocalNode((), frozenset(own + other), (link,), None, frozenset()))
        backend.activate()


def write_detour(start, problems):
    with IPRoute() as iproute:
        Detour(iproute).ensure((ip_address("10.244.1.0"), ip_address("fd00:10:244:1::")), ())


def policy_states():
    chance, state = random.Random(1), PolicyState()
    subject = Subject(only(FRIENDS, ports(1, 3, 5, 7)), CLOSED)
    state.apply(step := changes({"eth0": subject}, {FRIENDS: joining("10.0.0.1", "fd00::1")}))
    yield state, step
    for _ in range(6):
        state.apply(step := random_changes(chance, state))
        yield state, step


def write_node_policy(start, problems):
    backend = start()
    for _, step in policy_states():
        backend.update_policy(step)
    assert "eth0" in backend.read_policy_links()


def write_pod_policy(start, problems):
    table = PodTable(AlwaysAllowed({8}, {128}), Limits(), lambda *_: None)
    for state, step in policy_states():
        table.write(state.subjects, state, step.groups)


def write_shield(start, problems):
    subprocess.run([NEW, "add table ip nat; add chain ip nat KUBE-SERVICES"], check=True)
    table = kube_proxy_bypass.KubeProxyBypass(problems)
    table.update(WEB)
    table.maintain()
    table.update({key(SERVICE[6]): WEB[key(SERVICE[4])], key(SERVICE[4]): None})


every_table = pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_services, "dataplane"),
        (write_node_policy, "dataplane_policy"),
        (write_pod_policy, "dataplane_policy"),
        (write_shield, "dataplane_shield"),
        (write_masquerade, "dataplane_bridges"),
        (write_detour, "dataplane_detour"),
    ],
    ids=["services", "node-policy", "pod-policy", "shield", "masquerade", "detour"],
)


def test_the_foreign_sets_do_crash_the_old_nft(node):
    node.run(NEW, "--file", FOREIGN)
    assert subprocess.run([OLD, "add table inet ours; delete table inet ours"]).returncode == -signal.SIGSEGV


@every_table
@pytest.mark.parametrize(
    ("ours", "theirs"), [(OLD, NEW), (NEW, OLD)], ids=["old-beside-new", "new-beside-old"]
)
def test_a_table_is_written_beside_foreign_sets(node, start, problems, use, write, name, ours, theirs):
    statuses = use(ours)
    node.run(theirs, "--file", FOREIGN)
    for _ in ("on an empty node", "after a restart"):
        write(start, problems)
    assert (statuses(), problems.lines()) == ({0}, [])
    assert tables(node, theirs) >= {*FOREIGN_TABLES, f"inet {name}"}


@every_table
def test_a_table_that_holds_a_new_nfts_sets_is_replaced(node, start, problems, use, write, name):
    """As the previous release has left them, where it ran with a new nft."""
    use(NEW)
    write(start, problems)
    node.run(NEW, f"add set inet {name} earlier {{ type ipv4_addr; }}")
    use(OLD)
    write(start, problems)
    assert problems.lines() == []
    assert f"inet {name}" in tables(node, OLD)


def test_a_map_that_the_last_release_has_declared_without_typeof_is_made_anew(node, start, problems, use):
    node.run(NEW, "add table inet dataplane; add chain inet dataplane refuse")
    node.run(NEW, "add map inet dataplane sources4 { type iface_index : ipv4_addr; }")
    use(NEW)
    write_services(start, problems)
    assert "inet dataplane" in tables(node, OLD)


def test_tables_are_removed_beside_foreign_sets(node, start, problems, use):
    use(OLD)
    for write in (write_services, write_node_policy, write_shield):
        write(start, problems)
    node.run(NEW, "--file", FOREIGN)
    kube_proxy_bypass.remove()
    for remnant in removal.policy_leftovers():
        remnant.remove()
    removal.remove()
    assert tables(node, NEW) == {*FOREIGN_TABLES, "ip nat"}


@pytest.mark.parametrize("backend", ["ebpf", "netlink"])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(OLD, NEW), (NEW, OLD)], ids=["old-beside-new", "new-beside-old"]
)
def test_an_agent_from_start_to_uninstall(in_sandbox, tmp_path, use, backend, ours, theirs):
    statuses = use(ours)
    with Lab(nodes=2, agent_args=[f"--backend={backend}"], agents=False) as lab:
        for node in lab.nodes:
            node.run(theirs, "--file", FOREIGN)
        lab.start_agents()
        client, (server,) = example.deploy(lab)
        lab.apply(objects.network_policy("web", {"app": "web"}, ingress=[{"from": [{"podSelector": {}}]}]))
        with EchoServer(server, example.SERVER_PORT):
            for address in example.CLUSTER_IPS.values():
                assert eventually(partial(ask, client, address, example.SERVICE_PORT), 30).server == "web-1"
        node = server.node
        written = (
            {"inet dataplane_shield"} if backend == "ebpf" else {"inet dataplane", "inet dataplane_policy"}
        )
        eventually(lambda: tables(node, theirs) >= written, 30)
        assert node.dpctl_json("status")["problems"] == []

        archive = tmp_path / "dump.tar.gz"
        assert node.dpctl("dump", str(archive)).returncode == 0
        listing = unpack(archive.read_bytes())["nftables.txt"].decode()
        assert all(f"table {table} {{" in listing for table in written)
        assert ("# table 'inet firewalld' is left out" if ours == OLD else "set blocklist") in listing

        lab.remove_pod(server)
        node.stop_agent()
        assert uninstall(node).returncode == 0
        assert tables(node, theirs) == FOREIGN_TABLES
    assert statuses() == {0}
