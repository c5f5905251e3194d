"""How long conntrack keeps a TCP connection that is closing, and what that means for ports and records."""

import socket
import time
from contextlib import ExitStack, closing

import pytest

from control.lab.host import Host
from control.lab.traffic import Connection, eventually
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack_events import EntryDecoder
from dataplane.nftables.conntrack import timeouts
from dataplane.nftables.conntrack.time_wait import TimeWaitScanner
from dataplane.nftables.ruleset import skeleton
from dataplane.nftables.ruleset.names import CLOSED_SECONDS
from dataplane.observation import END_REASONS
from tests.harness.flow_records import end
from tests.harness.nftables.hosts import FAR, POD, PRECISION, plug
from tests.harness.nftables.values import NODE_ADDRESSES, pod_port
from tests.harness.probes import nft_table

pytestmark = pytest.mark.long

OTHER_POD = {4: "10.244.1.3", 6: "fd00:10:244:1::3"}
SERVER_PORT, CLIENT_PORT = 9000, 40000
CLOSE_WAIT = 5


@pytest.fixture
def listeners(hosts):
    with ExitStack() as stack:
        listeners = {
            family: stack.enter_context(hosts.far.socket(family, socket.SOCK_STREAM)) for family in FAR
        }
        for family, listener in listeners.items():
            listener.bind((FAR[family], SERVER_PORT))
            listener.listen()
        yield listeners


def closed_by_server(pod, listeners, family, port=CLIENT_PORT):
    """Gives the client's socket, which has seen the server's FIN, and the port that the server saw."""
    client = pod.socket(family, socket.SOCK_STREAM)
    client.settimeout(10)
    if family == 6:
        client.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    client.bind(("", port))
    client.connect((FAR[family], SERVER_PORT))
    accepted, (_, seen_port, *_) = listeners[family].accept()
    accepted.close()
    assert client.recv(1) == b""
    return client, seen_port


@pytest.fixture
def other(node, hosts, tmp_path):
    """A second pod, with the backend running."""
    other = Host("other", tmp_path / "other")
    plug(node, other, "dpv1", OTHER_POD.values())
    hosts.restart().add_pod(pod_port("dpv1", *OTHER_POD.values()))
    yield other
    other.destroy()


def seconds_left(state):
    entries = map(EntryDecoder(0).decode, conntrack.all_messages())
    return [entry.seconds_left for entry in entries if entry.state == state]


@pytest.mark.parametrize("translator", ["agent", "operator"])
def test_no_other_pod_gets_a_port_that_the_server_has_in_time_wait(node, hosts, listeners, translator, other):
    """The server would take the other pod's SYN for an old one, by its timestamp."""
    snat = (
        f"snat ip to {NODE_ADDRESSES[4]}; snat ip6 to {NODE_ADDRESSES[6]};"
        if translator == "operator"
        else ""
    )
    with nft_table(node, f"chain c {{ type nat hook postrouting priority 100; {snat} }}"):
        for family in FAR:
            client, seen_port = closed_by_server(hosts.pod, listeners, family)
            client.close()
            assert seen_port == CLIENT_PORT
        assert len(hosts.records(2)) == 2
        time.sleep(CLOSED_SECONDS + 0.1)
        for family in FAR:
            client, seen_port = closed_by_server(other, listeners, family)
            client.close()
            assert seen_port != CLIENT_PORT


def test_a_client_whose_port_the_server_still_knows_gets_one_of_another_range(
    hosts, listeners, other, family
):
    with Connection(hosts.pod, FAR[family], SERVER_PORT) as forgotten, listeners[family].accept()[0]:
        conntrack.delete(conntrack.all_flows(family))
        client, seen_port = closed_by_server(other, listeners, family, forgotten.source_port)
        client.close()
    assert 1024 <= seen_port < 30000


def test_a_half_closed_connection_lasts_as_under_kube_proxy(node, hosts, listeners, family):
    hosts.restart()
    with (
        closing(closed_by_server(hosts.pod, listeners, family)[0]),
        closing(closed_by_server(node, listeners, family, CLIENT_PORT + 1)[0]),
    ):
        eventually(lambda: len(seconds_left(CLOSE_WAIT)) == 2)
        assert min(seconds_left(CLOSE_WAIT)) > 3500


@pytest.mark.parametrize("found", ["early", "at the stop", "on expiry"])
def test_a_held_port_s_connection_has_one_record_with_its_end(hosts, listeners, monkeypatch, found):
    # The next agent must start while the entries have more than CLOSED_SECONDS left, or it reports them too.
    held_seconds = {"early": 5, "at the stop": 9, "on expiry": 3}[found]
    for module in (skeleton, timeouts):
        monkeypatch.setattr(module, "HELD_PORT_SECONDS", held_seconds)
    if found != "early":
        monkeypatch.setattr(TimeWaitScanner, "take_recent", lambda _: [])
    backend = hosts.restart()
    clients = [closed_by_server(hosts.pod, listeners, family)[0] for family in FAR]
    time.sleep(0.1)
    before = time.monotonic_ns()
    for client in clients:
        client.close()
    eventually(lambda: len(seconds_left(timeouts.TCP_TIME_WAIT)) == 2)
    if found == "at the stop":
        backend = hosts.restart()
    records = hosts.records(2)
    latest = time.monotonic_ns() - (held_seconds * timeouts.SECOND if found == "on expiry" else 0)
    assert {end(record, "source") for record in records} == {
        (address, CLIENT_PORT) for address in POD.values()
    }
    for record in records:
        assert END_REASONS[record.end_reason] == "closed"
        assert before - PRECISION < record.ended < latest + PRECISION
    eventually(lambda: not seconds_left(timeouts.TCP_TIME_WAIT), held_seconds + 10)
    backend.observer.collect()
    assert hosts.batches == []


@pytest.mark.parametrize(
    "take", [TimeWaitScanner.take_recent, TimeWaitScanner.take_all], ids=["recent", "all"]
)
def test_a_last_fin_that_comes_during_the_search_is_the_end(hosts, listeners, limits, monkeypatch, take):
    hosts.restart().observer.stop()
    client, _ = closed_by_server(hosts.pod, listeners, 4)
    time.sleep(0.1)
    list_entries = conntrack.masqueraded_messages

    def close_and_list():
        client.close()
        eventually(lambda: seconds_left(timeouts.TCP_TIME_WAIT))
        return list_entries()

    monkeypatch.setattr(conntrack, "masqueraded_messages", close_and_list)
    before = time.time_ns()
    ((_, ended),) = take(TimeWaitScanner(limits))
    assert ended > before - PRECISION
