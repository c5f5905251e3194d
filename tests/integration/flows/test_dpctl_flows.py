import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from ipaddress import ip_address

import pytest
from click.testing import CliRunner

from control.agent.api.server import QueryServer
from control.defaults import QUERY_SOCKET
from control.dpctl.flow_table import FlowTable
from control.dpctl.main import dpctl
from control.model.names import Name
from dataplane.limits import Limits
from dataplane.observation import DROP_REASONS, END_REASONS, OUTCOMES, REFUSED
from dataplane.state import FrontendKey, Protocol
from tests.harness.flow_records import FlowPipeline, numbered, read_lines, record


@pytest.fixture
def rig(tmp_path, limits):
    rig = FlowPipeline(tmp_path, f"--limit=waiting_records={limits.waiting_records}")
    flows = rig.flows
    queries = {
        "flows": flows.stream_recent,
        "active-flows": flows.stream_active,
        "follow-flows": flows.follow,
    }
    QueryServer(tmp_path / QUERY_SOCKET, queries, limits)
    rig.arguments = [f"--state-dir={tmp_path}", "flows"]
    rig.names.set_local_pod("a", Name("shop", "cart"), [ip_address("10.244.1.2")])
    rig.names.set_local_pod("b", Name("data", "db-0"), [ip_address("10.244.1.3")])
    rig.names.set_service(FrontendKey(ip_address("10.96.0.5"), 80, Protocol.TCP), Name("data", "db"))
    return rig


def run(rig, *arguments):
    done = CliRunner().invoke(dpctl, [*rig.arguments, *arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@contextmanager
def following(rig):
    rig.deliver(numbered([0]))
    command = [sys.executable, "-m", "control.dpctl.main", *rig.arguments, "-f", "--last=1", "-o", "json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as follower:
        try:
            assert read_lines(follower.stdout.readline()) == ([0], {})
            yield follower
        finally:
            follower.kill()


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        ("", [1, 2, 3, 4]),
        ("--last 2", [3, 4]),
        ("--last 0", []),
        ("--pod cart", [1, 2]),
        ("--pod cart --last 1", [2]),
        ("--pod data/db-0", [2, 4]),
        ("--pod shop/db-0", []),
        ("--namespace data", [2, 3, 4]),
        ("--service db", [2, 3]),
        ("--service data/db --verdict rejected", [3]),
        ("--workload cart", [1, 2]),
        ("--workload data/pod/db-0", [2, 4]),
        ("--workload Deployment/cart", []),
        ("--workload art", []),
        ("--port 5432", [2]),
        ("--port 40000", [1, 2, 3, 4]),
        ("--ip 10.96.0.5", [2, 3]),
        ("--ip ::ffff:10.244.1.3", [2, 4]),
        ("--ip 198.51.100.9", [1]),
        ("--unanswered", [1, 4]),
        ("--unanswered --since 1m", [4]),
        ("--since 2000-01-01T00:00:00Z", [1, 2, 3, 4]),
    ],
)
def test_filters(rig, flags, numbers):
    rig.deliver(
        record(
            translated_source="198.51.100.9", sent_packets=1, ended=max(time.monotonic_ns() - 61 * 10**9, 0)
        )
        + record(
            "10.244.1.2", "10.96.0.5", "10.244.1.3", backend_port=5432, sent_packets=2, received_packets=1
        )
        + record("192.0.2.1", "10.96.0.5", sent_packets=3, outcome=OUTCOMES.index("rejected"))
        + record("192.0.2.1", "10.244.1.3", sent_packets=4, ended=time.monotonic_ns())
    )
    assert read_lines(run(rig, "-o", "json", *flags.split()))[0] == numbers


def test_active_connections_are_sorted_by_start(rig):
    rig.observer.open = b"".join(
        record(started=n * 10**9, sent_packets=n, received_packets=1, end_reason=0) for n in (2, 3, 1)
    )
    assert read_lines(run(rig, "--active", "-o", "json"))[0] == [1, 2, 3]
    assert run(rig, "--active").split().count("open") == 3


@pytest.mark.parametrize(
    ("fields", "result"),
    [
        ({"protocol": 17, "received_packets": 1}, "answered"),
        ({"protocol": 17}, "unanswered"),
        ({}, "unanswered"),
        ({"received_packets": 1}, "timeout"),
        ({"received_packets": 1, "flags": REFUSED, "end_reason": END_REASONS.index("reset")}, "refused"),
    ],
)
def test_the_table_tells_an_answered_query_from_a_syn_that_nobody_answered(rig, fields, result):
    rig.deliver(record(**{"end_reason": END_REASONS.index("timeout")} | fields))
    assert run(rig).split()[-1] == result


@pytest.mark.parametrize(
    "flags",
    [
        "--since soon",
        "--since 0",
        "--since 1h30",
        "--since=-5m",
        "--since 2999-01-01",
        "--ip web",
        "--port 0",
    ],
)
def test_a_bad_filter_is_named(rig, flags):
    done = CliRunner().invoke(dpctl, [*rig.arguments, *flags.split()])
    assert (done.exit_code, f"'{flags.replace('=', ' ').split()[0]}'" in done.stderr) == (2, True)


def test_since_says_when_it_leaves_records_out(rig):
    rig.deliver(record(ended=time.monotonic_ns()) * 1001)
    done = CliRunner().invoke(dpctl, [*rig.arguments, "--since=1h", "-o", "json"])
    assert (len(done.stdout.splitlines()), "--last shows more" in done.stderr) == (1000, True)


def test_follow_and_active_exclude_each_other(rig):
    assert CliRunner().invoke(dpctl, [*rig.arguments, "--follow", "--active"]).exit_code == 2


@pytest.mark.parametrize("output", ["table", "json"])
def test_no_control_character_is_printed(rig, output):
    name = 'a\x1b[2J\x7f\x9b\u202e\n"lost":{'
    rig.names.set_local_pod("c", Name("shop", name), [ip_address("10.244.2.2")])
    rig.deliver(record())
    last = run(rig, "-o", output).removesuffix("\n").split("\n")[-1]
    assert last.isprintable()
    assert "shop/a\\x1b[2J" in last if output == "table" else json.loads(last)["destination"]["pod"] == name


@pytest.mark.parametrize("width", [80, 100, 120])
@pytest.mark.parametrize("may_grow", [False, True])
def test_the_table_fits_the_terminal(rig, width, may_grow):
    rig.names.set_local_pod("c", Name("n" * 63, "p" * 200 + "-x2x9q"), [ip_address("10.244.2.2")])
    longest = DROP_REASONS.index(max(DROP_REASONS, key=len))
    batch = record("10.244.2.2", "10.244.2.2", "10.244.2.2") + record(
        outcome=1, drop_reason=longest, protocol=58
    )
    lines = rig.formatter.lines(batch)
    table = FlowTable([] if may_grow else lines, may_grow=may_grow, width=width)
    rows = [table.header(), *map(table.row, lines)]
    assert max(map(len, rows)) <= width
    assert "9q:80 " in rows[1]
    assert rows[2].endswith(f"dropped:{DROP_REASONS[longest]}")


@pytest.mark.parametrize("limits", [Limits(waiting_records=1000)], ids=["lowered"])
def test_a_slow_follower_is_told_what_it_missed_and_ctrl_c_is_quiet(rig):
    with following(rig) as follower:
        rig.deliver(numbered(range(1, 5001)))
        assert read_lines("".join(follower.stdout.readline() for _ in range(1000)))[0] == [*range(4001, 5001)]
        follower.send_signal(signal.SIGINT)
        assert follower.stderr.read() == "dpctl: missed 4000 records (follower_behind)\n"
        assert follower.wait() == 130


def test_a_closed_pipe_ends_it_quietly(rig):
    with following(rig) as follower:
        follower.stdout.close()
        rig.deliver(numbered([1]))
        assert (follower.stderr.read(), follower.wait()) == ("", 0)
