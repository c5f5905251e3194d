"""A stand-in for the API server's list of agent pods and its exec, in front of any number of agents.

tests/system/cluster has the real ones, but two nodes only.
"""

import base64
import hashlib
import json
import ssl
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import websocket

from control.dpctl.client import Agent
from control.dpctl.frames import END_OF_ANSWER, frame
from control.lab.objects import Manifest

_ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # of RFC 6455
_TOKEN = "stand-in"
_FRAME_BYTES = 32 << 10  # as the kubelet copies them


def agent_pod(
    node: str, name: str = "", *, state: str = "running", ready: bool = True, **metadata: str
) -> Manifest:
    status = {
        "name": "agent",
        "ready": ready,
        "state": {state: {} if state == "running" else {"reason": "CrashLoopBackOff"}},
    }
    return {
        "metadata": {"name": name or node, **metadata},
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "containerStatuses": [status]},
    }


class _Handler(BaseHTTPRequestHandler):
    server: "StandInApi"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].split("/")
        if self.headers["Authorization"] != f"Bearer {_TOKEN}":
            self._send(401, {"message": "Unauthorized"})
        elif path[-1] == "pods":
            self._send(200, {"items": self.server.pods if path[-2] == "kube-system" else []})
        elif isinstance(agent := self.server.agents[path[-2]], int):
            self._send(agent, {"message": f'pods "{path[-2]}" is forbidden'})
        else:
            self.server.entered.append(path[-2])
            time.sleep(self.server.exec_seconds)
            self._upgrade()
            with suppress(OSError, websocket.WebSocketException):
                self._relay(path[-2], agent)

    def log_message(self, *_: object) -> None:
        pass

    def _send(self, status: int, document: object) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(document).encode())))
        self.end_headers()
        self.wfile.write(body)

    def _upgrade(self) -> None:
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _ACCEPT_SUFFIX).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.send_header("Sec-WebSocket-Protocol", self.headers["Sec-WebSocket-Protocol"])
        self.end_headers()
        self.close_connection = True

    def _relay(self, pod: str, agent: Agent | str | None) -> None:
        channels = websocket.WebSocket()
        channels.sock, channels.connected = self.connection, True

        def write(channel: bytes, data: bytes) -> None:
            for start in range(0, len(data), _FRAME_BYTES):
                message = channel + data[start : start + _FRAME_BYTES]
                self.wfile.write(
                    websocket.ABNF(1, 0, 0, 0, websocket.ABNF.OPCODE_BINARY, 0, message).format()
                )

        if isinstance(agent, str):
            write(b"\2", agent.encode())
            return
        while (received := channels.recv_data())[0] == websocket.ABNF.OPCODE_BINARY:
            if received[1] == b"\0\n":
                return
            if agent is None:
                continue
            time.sleep(self.server.round_trip_seconds)
            if (key := (pod, request := received[1][1:])) not in self.server.answers:
                self.server.answers[key] = b"".join([*map(frame, agent.send(request, 0)), END_OF_ANSWER])
            write(b"\1", self.server.answers[key])
            if self.server.cuts_idle_relays:
                return


class StandInApi(ThreadingHTTPServer):
    """Serves over TLS during its `with` block, and writes a kubeconfig that leads to it.

    `agents` has, by pod, an Agent, an HTTP status that refuses the exec, the text with which the command
    fails, or None for a command that hangs. An answer is worked out once, and then replayed.
    """

    request_queue_size = 512
    cuts_idle_relays = False

    def __init__(
        self,
        folder: Path,
        agents: Mapping[str, Agent | int | str | None],
        exec_seconds: float = 0,
        round_trip_seconds: float = 0,
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.agents, self.pods = dict(agents), list(map(agent_pod, agents))
        self.answers: dict[tuple[str, bytes], bytes] = {}
        self.entered: list[str] = []
        self.exec_seconds, self.round_trip_seconds = exec_seconds, round_trip_seconds
        certificate, key, self.kubeconfig = (
            folder / "server.crt",
            folder / "server.key",
            folder / "kubeconfig",
        )
        command = "openssl req -x509 -nodes -subj /CN=lab -newkey rsa:2048 -addext subjectAltName=DNS:api.lab"
        subprocess.run(
            [*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        cluster = {
            "server": f"https://127.0.0.1:{self.server_port}",
            "certificate-authority": str(certificate),
            "tls-server-name": "api.lab",
        }
        users = {"viewer": _TOKEN, "stranger": "wrong"}
        config = {
            "current-context": "viewer",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "contexts": [{"name": name, "context": {"cluster": "lab", "user": name}} for name in users],
            "users": [{"name": name, "user": {"token": token}} for name, token in users.items()],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self) -> "StandInApi":
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.socket.close()
