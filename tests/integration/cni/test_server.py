import json
import socket
import stat
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataplane.cni.protocol import MAX_REQUEST_BYTES, CniError, CniReply, parse_request
from dataplane.cni.server import CniServer
from dataplane.errors import DataplaneError
from dataplane.limits import Limits

STATUS = b"CNI_COMMAND=STATUS\0\0"
CONFIG = b'{"cniVersion": "1.1.0", "name": "dataplane"}'


def handle(request):
    if request.config.name == "bug":
        raise KeyError("a bug")
    return CniReply()


@pytest.fixture
def state_dir(limits):
    with tempfile.TemporaryDirectory() as folder:
        running = CniServer(Path(folder), limits, handle)
        running.start()
        yield Path(folder)
        running.stop()


def connect(state_dir):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(str(state_dir / "cni.sock"))
    return connection


def read_reply(connection):
    code, _, body = connection.recv(1 << 16).removesuffix(b"\0").partition(b"\n")
    return int(code), json.loads(body or "{}").get("msg", "")


def ask(state_dir, message):
    with connect(state_dir) as connection:
        connection.sendall(message)
        connection.shutdown(socket.SHUT_WR)
        return read_reply(connection)


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        (b"GET / HTTP/1.0\r\n\r\n", 6, "did not come from"),
        (b"CNI_COMMAND=\xff\x1b\0\0" + CONFIG, 4, "CNI_COMMAND"),
        (STATUS + CONFIG[:-1], 6, "truncated"),
        (STATUS + b'{"name": "\xff"}', 6, "cannot read"),
        (STATUS + b'{"deep": ' + b"[" * 100_000, 6, "cannot read"),
        (STATUS + b'{"cniVersion": "1.1.0"}', 7, "name"),
        (STATUS + CONFIG.replace(b"1.1.0", b"1.0.0"), 1, "STATUS needs cniVersion 1.1.0"),
        (bytes(MAX_REQUEST_BYTES + 1), 6, "larger than"),
        (STATUS + CONFIG.replace(b"dataplane", b"bug"), 999, "a bug"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_request_gets_an_error_and_the_server_goes_on(state_dir, message, code, cause):
    got_code, text = ask(state_dir, message)
    assert got_code == code and cause in text
    assert ask(state_dir, STATUS + CONFIG) == (0, "")


def test_silent_client_holds_nobody_up(state_dir):
    with connect(state_dir):
        assert ask(state_dir, STATUS + CONFIG) == (0, "")


@pytest.mark.parametrize("limits", [Limits(request_seconds=0.05)], ids=["lowered"])
def test_silent_client_is_cut_off(state_dir):
    with connect(state_dir) as connection:
        assert read_reply(connection) == (5, "the request did not end within 0.05 s")


def test_socket_is_for_its_owner_only(state_dir):
    assert stat.S_IMODE((state_dir / "cni.sock").stat().st_mode) == 0o600


def test_second_agent_does_not_take_the_socket(state_dir):
    with pytest.raises(DataplaneError, match="another agent"):
        CniServer(state_dir, Limits(), handle).start()
    assert ask(state_dir, STATUS + CONFIG) == (0, "")


def test_overlong_state_dir_is_named(tmp_path):
    with pytest.raises(DataplaneError, match="too long for a socket"):
        CniServer(tmp_path / ("x" * 100), Limits(), handle).start()


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 120), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_request_parses_to_safe_text_or_is_a_cni_error(start, length, noise):
    whole = b"CNI_COMMAND=ADD\0CNI_CONTAINERID=abc\0CNI_IFNAME=eth0\0CNI_ARGS=K8S_POD_NAME=web\0\0" + CONFIG
    try:
        request = parse_request(whole[:start] + noise + whole[start + length :])
    except CniError as error:
        assert error.code in (1, 4, 6, 7)
    else:
        assert (request.container_id + request.interface + request.pod_name).isprintable()
