"""Writing, reading back, adopting, repairing and removing the table."""

import random
import threading
from ipaddress import ip_address, ip_network

import pytest

from dataplane.backend import Suspect
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.netfilter import command, readback, rewrite
from dataplane.nftables import removal
from dataplane.state import PeerPath, Protocol
from tests.harness.nftables.generators import random_frontend
from tests.harness.nftables.values import SERVICE, WEB, frontend, key, listing, pod_port

ROUTE_LOCALNET = "ipv4/conf/all/route_localnet"
IDLE_TIMEOUT = "netfilter/nf_conntrack_tcp_timeout_established"


def test_every_change_is_one_transaction_and_reads_back(backend, scripts, problems):
    chance, wanted = random.Random(1), {}
    keys = [key(SERVICE[family], 80, protocol) for family in (4, 6) for protocol in Protocol]
    for _ in range(25):
        changes = {
            each: random_frontend(chance, each.address.version) if chance.random() < 0.8 else None
            for each in chance.sample(keys, 4)
        }
        backend.update_frontends(changes)
        wanted = {each: value for each, value in (wanted | changes).items() if value}
        assert backend.read_frontends() == wanted
    assert len(scripts) == 25
    assert not any("delete table" in script for script in scripts)
    assert problems.lines() == []


def test_peers_and_pods_end_as_after_a_fresh_start(node, start, backend, scripts):
    def path(number, address):
        cidrs = ip_network(f"10.244.{number}.0/24"), ip_network(f"fd00:10:244:{number}::/64")
        return PeerPath(cidrs, (ip_address(address),), ip_address(address))

    peers = {"n2": path(2, "192.168.77.12"), "n4": path(4, "192.168.77.13")}
    pod = pod_port("wire", "10.244.1.2", "fd00:10:244:1::2")
    backend.update_peers({"n2": path(2, "192.168.77.99"), "n3": path(3, "192.168.77.13")})
    backend.update_peers(peers)
    backend.update_peers({"n3": None})
    backend.add_pod(pod)
    backend.add_pod(pod_port("eth0", "10.244.1.3"))
    backend.remove_pod(pod_port("eth0", "10.244.1.3"))
    assert backend.read_pod_links() == {index_of("wire")}
    assert not any("delete table" in script for script in scripts)
    changed = listing(node)

    fresh = start()
    fresh.update_peers(peers)
    fresh.add_pod(pod)
    fresh.activate()
    assert listing(node) == changed


def test_nothing_changes_until_activation(node, start, scripts):
    start(WEB).activate()
    before = node.run("nft", "--handle", "list ruleset")
    successor = start({key(SERVICE[6]): frontend()})
    successor.add_pod(pod_port("wire", "10.244.1.2"))
    successor.maintain()
    assert node.run("nft", "--handle", "list ruleset") == before
    assert successor.read_frontends() == WEB
    scripts.clear()
    successor.activate()
    assert len(scripts) == 1
    assert successor.read_frontends() == {key(SERVICE[6]): frontend()}


@pytest.mark.parametrize(
    "damage",
    [
        "flush ruleset",
        "flush table inet dataplane",
        "flush map inet dataplane backends4",
        "add element inet dataplane unmasqueraded4 { 8.8.8.8 }",
        "insert rule inet dataplane check_forwarded drop",
        "add chain inet dataplane check_forwarded { policy drop; }",
        "add table inet dataplane { flags dormant; }",
    ],
)
def test_damage_is_repaired(node, backend, damage):
    backend.update_frontends(WEB)
    intact = listing(node)
    node.run("nft", damage)
    backend.maintain()
    assert listing(node) == intact


@pytest.mark.parametrize(
    "older", ["map sizes4 { type mark : mark; }", "chain check_source { type filter hook input priority 0; }"]
)
def test_what_another_version_has_declared_otherwise_is_made_anew_and_counters_go_on(node, start, older):
    start(WEB).activate()
    fresh = listing(node)
    node.run("nft", "flush ruleset")
    rest = "counter begun { packets 7 bytes 0; }; chain other { }"
    node.run("nft", "-f", "-", stdin=f"table inet dataplane {{ {older}; {rest}; }}")
    start(WEB).activate()
    assert readback.counters("dataplane")["begun"] == 7
    node.run("nft", "reset counters")
    assert listing(node) == fresh


def test_a_change_does_not_hide_damage(node, backend):
    backend.update_frontends(WEB)
    node.run("nft", "flush map inet dataplane sizes4")
    backend.update_frontends({key(SERVICE[6]): frontend()})
    assert backend.read_frontends() == {**WEB, key(SERVICE[6]): frontend()}


def test_repetition_and_other_tables_cause_no_work(node, backend, scripts):
    backend.update_frontends(WEB)
    scripts.clear()
    node.run("nft", "add table ip dataplane; add table inet other; add chain inet other dataplane")
    backend.update_frontends(WEB)
    backend.maintain()
    backend.repair(Suspect.EVERYTHING)
    assert scripts == []


def test_a_failure_is_reported_and_retried(backend, problems, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(command, "find_tool", lambda _: "/bin/false")
        backend.update_frontends(WEB)
        assert problems.lines() == ["cannot write the table inet dataplane: nft failed: status 1"]
        with pytest.raises(DataplaneError, match="not up to date"):
            backend.add_pod(pod_port("wire", "10.244.1.2"))
    backend.maintain()
    assert (backend.read_frontends(), problems.lines()) == (WEB, [])


def test_nft_has_the_whole_script_before_it_starts(tmp_path, monkeypatch):
    """So it cannot commit half of one when the agent is killed."""
    (measuring := tmp_path / "nft").write_text("#!/bin/sh\nstat -L -c %s /dev/stdin >&2; exit 1\n")
    measuring.chmod(0o755)
    monkeypatch.setattr(command, "find_tool", lambda _: str(measuring))
    with pytest.raises(DataplaneError, match=r"nft failed: 1000000$"):
        command.run_nft("\n" * 1_000_000)


def test_each_deletion_raises_the_alert(node, start):
    alerts = threading.Semaphore(0)
    backend = start(on_damage=lambda damage: alerts.release())
    backend.activate()
    for _ in range(3):
        node.run("nft", "flush ruleset")
        assert alerts.acquire(timeout=20)
        backend.repair(Suspect.TABLES)
        assert readback.has_rules("dataplane")


def test_a_table_that_is_deleted_as_soon_as_it_is_written_is_written_again(node, start, monkeypatch):
    backend, run_nft = start(WEB), command.run_nft
    with monkeypatch.context() as patch:
        patch.setattr(rewrite, "run_nft", lambda script: (run_nft(script), run_nft("flush ruleset")))
        with pytest.raises(DataplaneError, match="not up to date"):
            backend.activate()
    backend.maintain()
    assert backend.read_frontends() == WEB


def test_a_hanging_nft_is_ended_and_described(tmp_path, monkeypatch):
    (hanging := tmp_path / "nft").write_text("#!/bin/sh\nexec sleep 1000\n")
    hanging.chmod(0o755)
    monkeypatch.setattr(command, "find_tool", lambda _: str(hanging))
    monkeypatch.setattr(command, "_LEAST_SECONDS", 0.1)
    with pytest.raises(DataplaneError, match=r"did not end in 0\.1 s: its state was [A-Z], and its wait"):
        command.run_nft("")


def test_without_nft_it_says_what_to_install(start, monkeypatch):
    monkeypatch.setattr(command, "find_tool", lambda _: None)
    with pytest.raises(DataplaneError, match="install the package nftables"):
        start()
    removal.remove()
    assert not removal.is_present()


def test_removal_leaves_the_node_as_it_was(node, start):
    node.run("nft", "add table inet other; add chain inet other c; add rule inet other c ct state new")

    def state():
        return node.run("nft", "list ruleset"), sysctl.read(ROUTE_LOCALNET), sysctl.read(IDLE_TIMEOUT)

    before = state()
    backend = start(WEB)
    assert state() == before
    backend.activate()
    assert state()[1:] == ("0", "3600")
    backend.update_frontends({key("127.0.0.1", 30000): frontend()})
    assert removal.is_present()
    removal.remove()
    assert state() == before


def test_the_last_release_s_route_localnet_is_given_back(start):
    sysctl.override(ROUTE_LOCALNET, "1", "netlink")
    start({key("127.0.0.1", 30000): frontend()}).activate()
    assert sysctl.read(ROUTE_LOCALNET) == "0"


def test_many_services_add_no_rule_and_no_work_to_a_change(node, start, scripts):
    def services(count):
        backends = [ip_address("10.128.0.0") + number for number in range(3)]
        return {key(ip_address("10.97.0.0") + number): frontend(*backends) for number in range(count)}

    def work(count):
        backend = start(services(count))
        backend.activate()
        scripts.clear()
        backend.update_frontends(WEB)
        assert len(backend.read_frontends()) == count + 1
        return list(scripts), sorted(node.run("nft", "--terse", "list table inet dataplane").splitlines())

    assert work(5000) == work(1)
