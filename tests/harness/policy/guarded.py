"""A pod that a NetworkPolicy guards, and checks of who reaches it."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.probes import outcome
from tests.harness.world import PORT

FORBIDDEN_PORT = 9999


GUARDED = {"app": "guarded"}
FROM_FRIENDS = [{"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}], "ports": [{"port": PORT}]}]
ONLY_FRIENDS = objects.network_policy("friends", GUARDED, ingress=FROM_FRIENDS)


def relabelled(pod, labels):
    manifest = pod.manifest()
    manifest["metadata"]["labels"] = labels
    return manifest


def admitted(world, server):
    """Which of `client` and `remote` reach it, which must be the same in both families."""
    found = [
        {pod.name for pod in (world.client, world.remote) if outcome(pod, address, PORT) == server.name}
        for address in server.addresses.values()
    ]
    assert found[0] == found[1]
    return found[0]


def wait_for_admitted(world, server, *names):
    def check():
        assert admitted(world, server) == set(names)
        return True

    eventually(check)


@contextmanager
def never_reached(client, server):
    """Keeps sending datagrams that policy forbids, and fails if one has arrived."""
    done = threading.Event()
    with (
        server.socket(6, socket.SOCK_DGRAM) as listener,
        client.socket(6, socket.SOCK_DGRAM) as sender,
        ThreadPoolExecutor(1) as pool,
    ):
        listener.bind(("::", FORBIDDEN_PORT))

        def keep_sending():
            for _ in range(60_000):
                for address in (f"::ffff:{server.address(4)}", server.address(6)):
                    sender.sendto(b"forbidden", (address, FORBIDDEN_PORT))
                if done.wait(0.01):
                    return

        sending = pool.submit(keep_sending)
        try:
            yield
        finally:
            done.set()
        sending.result()
        with pytest.raises(BlockingIOError):
            listener.recv(100, socket.MSG_DONTWAIT)
