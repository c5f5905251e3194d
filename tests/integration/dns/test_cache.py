"""The cache in front of a real CoreDNS."""

import random
import re
import shutil
import socket
import time
from functools import partial
from signal import SIGKILL

import dns.edns
import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rrset
import pytest
from scapy.layers.inet import UDP

from control.lab.traffic import Connection, eventually
from tests.harness.dns import WEB, cached, learn, resolve, server_stopped
from tests.harness.lab.coredns import CLUSTER_DNS, exchange
from tests.harness.prerequisites import require
from tests.harness.probes import SILENCE, capture, ip_header, send_raw
from tests.harness.prometheus import samples, total
from tests.harness.world import query


@pytest.fixture(autouse=True)
def empty_cache(world):
    query(world.n1, "dns-flush")


def random_query(chance):
    label = chance.choice(["web.default.svc", "only4", "www", "many", "note", "_http._tcp", "none", "x" * 60])
    name = "".join(chance.choice([letter, letter.upper()]) for letter in f"{label}.example.test")
    # CoreDNS gives no SOA for a type that the end of a CNAME lacks, so that cannot be cached.
    kinds = ["A", "AAAA"] if label == "www" else ["A", "A", "AAAA", "TXT", "SRV", "HTTPS"]
    asked = dns.message.make_query(name, chance.choice(kinds))
    asked.flags = sum(flag for flag in (dns.flags.RD, dns.flags.AD, dns.flags.CD) if chance.random() < 0.5)
    if chance.random() < 0.5:
        asked.use_edns(0, chance.choice([0, dns.flags.DO]), chance.choice([512, 1232, 4096]))
    return asked


def meaning(reply):
    """All but the TTLs and the order of records. The question keeps its letter case."""
    sections = [{(r.name, r.rdtype, frozenset(r)) for r in rrsets} for rrsets in reply.sections[1:]]
    return (
        reply.id,
        reply.flags,
        reply.question[0].to_text(),
        reply.edns,
        reply.ednsflags,
        reply.payload,
        sections,
    )


def test_a_hit_is_what_the_server_would_have_said(world, family):
    chance = random.Random(family)
    queries = [random_query(chance) for _ in range(60)]
    direct = [
        dns.message.from_wire(exchange(world.remote, world.third.address(family), q.to_wire()))
        for q in queries
    ]

    def is_served_from_the_cache(wire):
        exchange(world.client, CLUSTER_DNS[family], wire)
        with server_stopped(world):
            return exchange(world.client, CLUSTER_DNS[family], wire, timeout=0.05)

    for asked in queries:  # each is learned from a query with another ID and letter case
        exchange(world.client, CLUSTER_DNS[family], b"id" + asked.to_wire()[2:12] + _lower_name(asked))
    for asked, wanted in zip(queries, direct, strict=True):
        hit = dns.message.from_wire(eventually(partial(is_served_from_the_cache, asked.to_wire())))
        assert meaning(hit) == meaning(wanted)
    assert {reply.rcode() for reply in direct if not reply.answer} == {dns.rcode.NOERROR, dns.rcode.NXDOMAIN}


def _lower_name(asked):
    name = asked.question[0].name.to_wire()
    return name.lower() + asked.to_wire()[12 + len(name) :]


def test_checksums_are_right_without_offload(world, family):
    learn(world, family, "www.example.test")
    world.client.run("ethtool", "-K", "eth0", "tx", "off")
    try:
        with server_stopped(world), capture(world.client) as arriving:
            assert resolve(world.client, CLUSTER_DNS[family], "www.example.test").answer
            packet = arriving.next(lambda packet: UDP in packet)
    finally:
        world.client.run("ethtool", "-K", "eth0", "tx", "on")
    assert packet[UDP].chksum != 0  # the pod's kernel has checked it


def test_ttls_count_down_and_bound_the_entry(world, family):
    learn(world, family, "brief.example.test")
    learn(world, family, WEB)
    learn(world, family, "none.example.test")
    expiries = {entry["name"]: entry["expiresInSeconds"] for entry in query(world.n1, "dns-list")}
    assert 20 < expiries[WEB] <= 25 and expiries["none.example.test"] <= 20
    time.sleep(1.1)
    with server_stopped(world):
        assert 5 <= resolve(world.client, CLUSTER_DNS[family], WEB).answer[0].ttl < 30
        with pytest.raises(TimeoutError):
            resolve(world.client, CLUSTER_DNS[family], "brief.example.test", timeout=SILENCE)


@pytest.mark.parametrize("kind", ["A", "AAAA"])
def test_any_address_may_come_first(world, family, kind):
    learn(world, family, "many.example.test", kind)
    with server_stopped(world):
        answers = [
            resolve(world.client, CLUSTER_DNS[family], "many.example.test", kind).answer[0]
            for _ in range(100)
        ]
    assert {len(answer) for answer in answers} == {5}
    assert len({answer[0] for answer in answers}) == 5


def test_what_must_not_be_cached_is_not(world, family):
    server = CLUSTER_DNS[family]
    assert resolve(world.client, server, "x.broken.test").rcode() == dns.rcode.SERVFAIL
    assert resolve(world.client, server, "elsewhere.invalid").rcode() != dns.rcode.NOERROR
    assert resolve(world.client, server, "huge.example.test").flags & dns.flags.TC
    assert len(resolve(world.client, server, "huge.example.test", payload=4096).answer[0]) == 199
    assert resolve(world.client, server, "never.example.test").answer[0].ttl == 0
    assert resolve(world.client, server, WEB, options=[dns.edns.GenericOption(10, bytes(8))]).answer
    assert resolve(world.client, world.third.address(family), "only4.example.test").answer
    with Connection(world.client, server, 53) as stream:
        dns.query.send_tcp(stream.socket, dns.message.make_query("edge.example.test", "A"))
        assert dns.query.receive_tcp(stream.socket, time.time() + 2)[0].answer
    learn(world, family, "note.example.test", "TXT")
    assert cached(world) == {("note.example.test", "TXT")}


def test_no_pod_can_plant_an_answer(world, family):
    asked = dns.message.make_query(WEB, "A")
    forged = dns.message.make_response(asked)
    forged.answer.append(dns.rrset.from_text(f"{WEB}.", 30, "IN", "A", "6.6.6.6"))
    with server_stopped(world), Connection(world.client, CLUSTER_DNS[family], 53, "udp") as waiting:
        waiting.socket.send(asked.to_wire())
        for forger in (world.neighbour, world.client, world.remote):
            for source in (CLUSTER_DNS[family], world.third.address(family), forger.address(family)):
                header = ip_header(source, world.client.address(family)) / UDP(
                    sport=53, dport=waiting.source_port
                )
                send_raw(forger, header / forged.to_wire())
        with world.neighbour.socket(family, socket.SOCK_DGRAM) as accomplice:
            accomplice.bind(("", 53))
            with Connection(world.client, world.neighbour.address(family), 53, "udp") as other:
                other.socket.send(asked.to_wire())
                accomplice.sendto(forged.to_wire(), accomplice.recvfrom(512)[1])
                assert other.socket.recv(512) == forged.to_wire()
    learn(world, family, "note.example.test", "TXT")
    assert "6.6.6.6" not in str(query(world.n1, "dns-list"))


def test_malformed_queries_go_on_unchanged(world, family):
    chance = random.Random(family)
    learn(world, family, WEB)
    sound = dns.message.make_query(WEB, "A").to_wire()
    with (
        server_stopped(world),
        capture(world.third) as arriving,
        Connection(world.client, CLUSTER_DNS[family], 53, "udp") as asker,
    ):
        for _ in range(150):
            mangled = bytearray(sound)
            mangled[chance.randrange(2, len(sound))] ^= chance.choice([1, 2, 4, 8, 16, 64, 128])
            mangled = bytes(mangled[: chance.randrange(1, 2 * len(sound))]) + chance.randbytes(
                chance.randrange(2) * 200
            )
            asker.socket.send(mangled)
            assert arriving.next(lambda packet, sent=mangled: bytes(packet).endswith(sent))
    learn(world, family, "only4.example.test")


def test_a_flood_of_random_names_leaves_the_rest_alone(world, tmp_path):
    require(shutil.which("dnsperf"), "dnsperf")
    learn(world, 4, WEB, pod=world.neighbour)
    names = tmp_path / "names"
    names.write_text("".join(f"n{number}.example.test A\n" for number in range(10_000)))
    report = world.client.run("dnsperf", "-s", CLUSTER_DNS[4], "-d", names, "-n1", "-q20", "-l15")
    assert re.search(r"Queries lost: +0 ", report), report
    learn(world, 4, "only4.example.test", pod=world.neighbour)
    assert (WEB, "A") in cached(world) and len(cached(world)) <= 2 + 4096


def test_dig_and_glibc_are_served(world, family, tmp_path):
    require(shutil.which("dig"), "dig")
    conf = tmp_path / "resolv.conf"
    search = "search other.svc.cluster.local svc.cluster.local cluster.local"
    conf.write_text(f"nameserver {CLUSTER_DNS[family]}\n{search}\noptions ndots:5 timeout:1 attempts:1\n")

    def look_up():
        script = 'mount --bind "$0" /etc/resolv.conf && getent --no-addrconfig ahosts web.default'
        by_glibc = world.client.run("unshare", "--mount", "sh", "-c", script, conf)
        by_dig = world.client.run(
            "dig", "+short", "+nocookie", "+tries=1", "+time=1", f"@{CLUSTER_DNS[family]}", "www.example.test"
        )
        return {line.split()[0] for line in by_glibc.splitlines()}, by_dig.split()

    wanted = (
        {"10.96.0.80", "fd00:10:96::80"},
        ["edge.example.test.", "internet.example.test.", "203.0.113.10"],
    )
    eventually(lambda: look_up() == wanted and len(cached(world)) == 5)
    with server_stopped(world):
        assert look_up() == wanted
    assert re.search(
        r"web\.default\.other\.svc\.cluster\.local +AAAA +NXDOMAIN .* default/client\n",
        world.n1.dpctl("dns", "list").stdout,
    )
    assert world.n1.dpctl_json("dns", "flush") == {"flushed": 5}
    assert cached(world) == set()


def test_with_the_agent_dead_names_resolve_and_entries_expire(world, family):
    learn(world, family, WEB)
    learn(world, family, "brief.example.test")
    world.n1.stop_agent(SIGKILL)
    try:
        assert resolve(world.client, CLUSTER_DNS[family], "only4.example.test").answer
        time.sleep(1.1)
        with server_stopped(world):
            assert resolve(world.client, CLUSTER_DNS[family], WEB).answer
            with pytest.raises(TimeoutError):
                resolve(world.client, CLUSTER_DNS[family], "brief.example.test", timeout=SILENCE)
    finally:
        world.n1.start_agent()


def test_flags_choose_the_server_and_the_scope_or_turn_the_cache_off(world):
    def restart(*flags):
        world.n1.stop_agent()
        world.n1.start_agent(*flags)

    learn(world, 4, WEB)
    try:
        restart("--no-dns-cache")
        resolve(world.client, CLUSTER_DNS[4], WEB)
        assert "--no-dns-cache" in world.n1.dpctl("dns", "list").stderr
        assert (
            world.n1.dpctl_json("map", "dump", "dns_answers")
            == world.n1.dpctl_json("map", "dump", "dns_servers")
            == []
        )
        restart(f"--dns-server={world.third.address(4)}", "--dns-cache-scope=node")
        resolve(world.client, CLUSTER_DNS[4], WEB)
        eventually(
            lambda: resolve(world.client, world.third.address(4), "only4.example.test") and cached(world)
        )
        assert cached(world) == {("only4.example.test", "A")}
        with server_stopped(world):
            assert resolve(world.neighbour, world.third.address(4), "only4.example.test").answer
    finally:
        restart()
    assert "only the eBPF backend" in world.n2.dpctl("dns", "list").stderr


def test_the_metrics_count_hits_misses_and_entries(world):
    def counts():
        names = ("dns_entries", "dns_upstream_seconds_count")
        results = [total(samples(world.n1, "dns_queries_total", result=result)) for result in ("hit", "miss")]
        return [*results, *(total(samples(world.n1, name)) for name in names)]

    learn(world, 4, WEB)
    before = counts()
    for name in (WEB, WEB, WEB, "x.broken.test"):
        resolve(world.client, CLUSTER_DNS[4], name)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 1, 0, 1]
    assert before[2] == 1
