"""Bad requests at every socket of a running agent."""

import json
import random
import re
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from control.lab.traffic import eventually
from tests.harness.bpf.frames import damaged
from tests.harness.small_limits import metric, told

pytestmark = pytest.mark.long

HEALTH_CHECK_PORT = 32000
DEEP = b"[" * 5000
CONFIG = b'{"cniVersion": "1.1.0", "name": "dataplane"}'
TRACE = (
    b'trace {"source": "default/client", "destination": "default/remote", "port": 80, "protocol": "TCP"}\n'
)
WRONG_VALUES = (
    None,
    True,
    -1,
    2**70,
    1.5,
    "",
    "\x00",
    "\x1b[2J",
    "a/b/c",
    "::%x",
    "x" * 5000,
    [],
    [None],
    {"": {}},
)


class AgentSocket(NamedTuple):
    """`good` is a request whose answer matches `welcome`. Any other answer must match `refusal`."""

    address: object
    good: bytes
    welcome: bytes
    refusal: bytes
    limit: str
    clients: str


def http(port, path, clients):
    good = b"GET %s HTTP/1.1\r\nHost: node\r\n\r\n" % path
    return AgentSocket(port, good, rb"HTTP/1.0 200 ", rb"HTTP/1.0 [45]\d\d ", "http_connections", clients)


SOCKETS = {
    "cni": AgentSocket(
        *("cni.sock", b"CNI_COMMAND=STATUS\0\0" + CONFIG, rb"0\n"),
        *(rb'\d{1,2}\n\{.*"msg":".+"\}\n\0', "cni_connections", "CNI calls"),
    ),
    "dpctl": AgentSocket(
        *("agent.sock", TRACE, rb'\{"result":'),
        *(rb'\{"error":"(?!the agent failed).+"\}', "dpctl_connections", "dpctl commands"),
    ),
    "metrics": http(19249, b"/readyz", "clients of /metrics"),
    "healthz": http(10256, b"/healthz", "health checks"),
    "health check": http(HEALTH_CHECK_PORT, b"/", "health checks"),
}


@pytest.fixture(scope="module")
def node(world):
    world.service(world.client, externalTrafficPolicy="Local", healthCheckNodePort=HEALTH_CHECK_PORT)
    return world.n1


@pytest.fixture(params=SOCKETS.values(), ids=SOCKETS)
def listener(request, node):
    yield request.param
    assert re.match(request.param.welcome, ask(node, request.param, request.param.good))
    assert "Traceback" not in node.agent_log()
    assert node.agent_log().replace("\n", "").isprintable()


def connect(node, listener):
    is_tcp = isinstance(listener.address, int)
    connection = node.socket(4 if is_tcp else socket.AF_UNIX, socket.SOCK_STREAM)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", listener.address) if is_tcp else str(node.state_dir / listener.address))
    return connection


def answer_on(connection):
    answer = b""
    with suppress(ConnectionResetError):  # since the agent left the rest of the request unread
        while chunk := connection.recv(1 << 16):
            answer += chunk
    return answer


def ask(node, listener, request):
    with connect(node, listener) as connection:
        with suppress(OSError):  # it has refused already
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
        return answer_on(connection)


def usage(node):
    """Threads, open files and resident KiB."""
    process = Path(f"/proc/{node.agent.pid}")
    resident = int(re.search(r"VmRSS:\s+(\d+)", (process / "status").read_text())[1])
    return len(list((process / "task").iterdir())), len(list((process / "fd").iterdir())), resident


def bad_requests(rng, good):
    yield from (good[:end] for end in range(1, len(good)))
    yield from (good.replace(b"{", b'{"a":' + DEEP), good.replace(b"e", b"\xff\xfe"), bytes(100))
    for _ in range(400):
        yield damaged(rng, bytes(14) + good, 14)[14:].strip(b"\r\n") or b"?"


def test_each_damaged_request_is_answered_and_nothing_builds_up(node, listener):
    def one_round():
        refused = 0
        for request in bad_requests(rng, listener.good):
            answer = ask(node, listener, request)
            assert re.match(listener.welcome + b"|" + listener.refusal, answer), (request, answer)
            refused += not re.match(listener.welcome, answer)
        return refused

    rng = random.Random(1)
    assert one_round() > 20
    threads, files, _ = usage(node)

    def growth():
        before = usage(node)[2]
        one_round()
        return usage(node)[2] - before

    # Garbage builds up until it is first collected. A leak of 256 bytes a request would never stop.
    assert any(growth() < 100 for _ in range(20))
    eventually(lambda: usage(node)[0] <= threads and usage(node)[1] <= files)


def test_an_endless_request_is_refused(node, listener):
    answer = ask(node, listener, listener.good[:5] + b"x" * (8 << 20))
    assert re.match(listener.refusal, answer) and b"the request is larger than" in answer


def test_a_trickle_is_cut_off_at_every_socket(node):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(node, listener)) for listener in SOCKETS.values()]
        with pytest.raises(ConnectionError):
            for _ in range(300):
                for connection in connections:
                    connection.send(b"x")
                time.sleep(0.1)
        for connection in connections:
            assert b"the request did not end within 3 s" in answer_on(connection)


def test_a_crowd_of_silent_clients_shuts_nobody_out(node, listener):
    threads, before = usage(node)[0], metric(node, "limit_overflows_total", limit=listener.limit)
    with ExitStack() as stack:
        crowd = [stack.enter_context(connect(node, listener)) for _ in range(200)]
        assert re.match(listener.welcome, ask(node, listener, listener.good))
        eventually(lambda: usage(node)[0] <= threads + 32, 1)
        turned_away = answer_on(crowd[0])
    message = (
        f"too many {listener.clients} at once, so some are turned away; raise --limit {listener.limit}=32"
    )
    assert re.match(listener.refusal, turned_away) and message.encode() in turned_away
    told(node, message)
    assert metric(node, "limit_overflows_total", limit=listener.limit) > before


def test_dpctl_says_why_when_followers_hold_every_slot(node):
    with ExitStack() as stack:
        for _ in range(32):
            follower = stack.enter_context(connect(node, SOCKETS["dpctl"]))
            follower.sendall(b"follow-flows\n")
            assert follower.recv(16) == b'{"result":null}\n'
        refused = node.dpctl("status")
    assert refused.returncode == 1 and "raise --limit dpctl_connections=32" in refused.stderr
    eventually(lambda: ask(node, SOCKETS["dpctl"], b"status\n").startswith(b'{"result":'))


def with_wrong_values(document):
    """The document, with each of its values in turn replaced by each wrong one."""
    yield from WRONG_VALUES
    if isinstance(document, dict):
        for key, value in document.items():
            yield from ({**document, key: wrong} for wrong in with_wrong_values(value))
    elif isinstance(document, list):
        yield from ([wrong] for wrong in with_wrong_values(document[0]))


def test_wrong_types_in_a_query_are_named(node):
    listener = SOCKETS["dpctl"]
    whole = json.loads(TRACE.partition(b" ")[2]) | {"family": 4, "source_port": 999}
    requests = [f"trace {json.dumps(wrong)}" for wrong in with_wrong_values(whole)]
    for name in ("status", "services", "pods", "facts", "trace", "flows", "recent-flows", "dns-list"):
        requests += [f'{name} {{"{key}": 1}}' for key in ("agent", "priority", "function", "count", "self")]
    for request in requests:
        answer = ask(node, listener, request.encode() + b"\n")
        is_default = re.search('"(family|source_port|protocol)": null', request)
        assert re.match(listener.welcome if is_default else listener.refusal, answer), (
            request,
            answer,
        )
        assert len(answer) < 2000 or is_default
    assert "Traceback" not in node.agent_log()


def test_wrong_types_in_a_cni_call_are_named_and_leak_no_address(world, node):
    listener, pod = SOCKETS["cni"], world.pod(node)
    used = metric(node, "ipam_addresses", state="used")
    pod.cni_del()
    whole = json.loads(CONFIG) | {
        "runtimeConfig": {
            "portMappings": [{"hostPort": 8000, "containerPort": 80, "protocol": "tcp", "hostIP": "0.0.0.0"}],
            "bandwidth": {
                "ingressRate": 10**6,
                "ingressBurst": 10**6,
                "egressRate": 10**6,
                "egressBurst": 10**6,
            },
        },
        "prevResult": {"interfaces": [{"name": "eth0"}], "ips": [{"address": "10.0.0.1/8", "interface": 0}]},
    }
    variables = {"CONTAINERID": pod.container_id, "IFNAME": "eth0", "NETNS": str(pod.namespace)}

    def call(command, config, **changed):
        header = "".join(
            f"CNI_{name}={value}\0" for name, value in {"COMMAND": command, **variables, **changed}.items()
        )
        return ask(node, listener, f"{header}\0{json.dumps(config)}".encode())

    calls = [(config, {}) for config in with_wrong_values(whole)]
    places = ("", "/", "relative", "/" + "x" * 5000, str(node.directory / "agent.log"), str(node.namespace))
    calls += [(whole, {"NETNS": place}) for place in places]
    for config, changed in calls:
        answer = call("ADD", config, **changed)
        assert re.match(listener.welcome + b"|" + listener.refusal, answer), (config, changed, answer)
        if re.match(listener.welcome, answer):
            assert not changed
            assert re.match(listener.welcome + rb"|(101|\d{1,2})\n", call("CHECK", config)), config
            assert re.match(listener.welcome, call("DEL", config))
    assert metric(node, "ipam_addresses", state="used") == used - 2
    assert "Traceback" not in node.agent_log()
