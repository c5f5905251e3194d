"""The traffic tools, which every other test trusts."""

import os
import socket

import pytest

from control.lab.cluster import Lab
from control.lab.traffic import Answer, Connection, EchoServer, ask, eventually

pytestmark = pytest.mark.long

families = pytest.mark.parametrize("family", [4, 6])
protocols = pytest.mark.parametrize("protocol", ["tcp", "udp"])


@pytest.fixture(scope="module")
def lab(in_sandbox):
    with Lab(nodes=1, agents=False) as lab, EchoServer(lab.outside, 80, name="echo"):
        yield lab


@families
@protocols
def test_the_answer_comes_from_the_dialled_address_and_tells_what_was_seen(lab, family, protocol):
    node = lab.nodes[0]
    with Connection(node, lab.internet[family], 80, protocol, source_port=4000) as connection:
        for payload in (b"a\tb", b""):
            assert connection.ask(payload) == Answer("echo", node.address(family), 4000, payload)


@pytest.mark.parametrize(("protocol", "size"), [("tcp", 5_000_000), ("udp", 8000)])
def test_large_messages(lab, protocol, size):
    payload = os.urandom(size)
    assert ask(lab.nodes[0], lab.internet[6], 80, protocol, payload, timeout=30).payload == payload


@families
@protocols
def test_a_closed_port_refuses(lab, family, protocol):
    with pytest.raises(ConnectionRefusedError):
        ask(lab.nodes[0], lab.internet[family], 81, protocol)


def test_silence_times_out(lab):
    with lab.outside.socket(4, socket.SOCK_DGRAM) as silent:
        silent.bind(("", 82))
        with pytest.raises(TimeoutError):
            ask(lab.nodes[0], lab.internet[4], 82, "udp", timeout=0.1)


def test_a_stopped_server_ends_its_connections_and_frees_its_port(lab):
    with EchoServer(lab.outside, 83):
        connection = Connection(lab.nodes[0], lab.internet[4], 83)
        connection.ask()
    with connection, pytest.raises(ConnectionError):
        connection.ask()
    with EchoServer(lab.outside, 83, name="next"):
        assert ask(lab.nodes[0], lab.internet[4], 83).server == "next"


def test_eventually_outlasts_errors_and_false_results():
    outcomes = [OSError(), AssertionError(), None, "done"]

    def check():
        outcome = outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert eventually(check) == "done"


def test_eventually_gives_up_with_the_last_outcome():
    def refuse():
        raise ConnectionRefusedError

    with pytest.raises(ConnectionRefusedError):
        eventually(refuse, timeout=0)
    with pytest.raises(AssertionError, match=r"still returns \[\]"):
        eventually(list, timeout=0)
