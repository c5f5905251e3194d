"""Traffic that goes on while something else happens, and checks of the basic paths."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from control.lab.traffic import Connection, ask, eventually
from tests.harness.probes import SILENCE
from tests.harness.world import PORT, SERVICE_PORT

_LONGEST_RUN = 300


@contextmanager
def steady_traffic(paths, protocols=("tcp", "udp"), dialled=("udp",), longest=_LONGEST_RUN, pause=0.01):
    """Keep traffic going, and fail if a datagram is lost or a flow changes its server or source.

    A path is a client, an address and a port. Each also gets a new connection in every round,
    over the protocols that are `dialled`.
    """
    with ExitStack() as stack:
        flows = {
            (*path, protocol): stack.enter_context(Connection(*path, protocol, timeout=10))
            for path in paths
            for protocol in protocols
        }
        first = {path: flow.ask() for path, flow in flows.items()}
        done, deadline = threading.Event(), time.monotonic() + longest

        def one_round():
            for path, flow in flows.items():
                try:
                    assert flow.ask() == first[path], path
                    if path[-1] in dialled:
                        ask(*path, timeout=10)
                except OSError as error:
                    raise AssertionError(f"{path}: {error!r}") from None

        def keep_asking():
            while not done.wait(pause) and time.monotonic() < deadline:
                one_round()

        asking = stack.enter_context(ThreadPoolExecutor(1)).submit(keep_asking)
        stack.callback(done.set)
        yield
        done.set()
        asking.result()
        one_round()


def untranslated_paths(world):
    return [
        (client, server.address(family), PORT)
        for family in world.families
        for client, server in (
            (world.client, world.neighbour),
            (world.client, world.remote),
            (world.remote, world.client),
            (world.n1, world.client),
            (world.client, world.n1),
        )
    ]


def translated_paths(world, service):
    return [
        path
        for family in world.families
        for path in (
            (world.client, service.ips[family], SERVICE_PORT),
            (world.n1, service.ips[family], SERVICE_PORT),
            (world.outside, world.n1.address(family), service.node_port),
            (world.client, world.internet[family], PORT),
        )
    ]


def reached(client, address, port=PORT, protocol="udp"):
    """The first answer that comes, once the network allows one."""
    return eventually(lambda: ask(client, address, port, protocol, timeout=SILENCE), 20)


def check_basics(world):
    """Check that pods see each other's own addresses, and reach nodes, a Service and the outside."""
    service = world.service(world.remote)
    for family in world.families:
        own = world.client.address(family)
        for protocol in ("tcp", "udp"):
            for address, port in ((world.remote.address(family), PORT), (service.ips[family], SERVICE_PORT)):
                assert reached(world.client, address, port, protocol)[:2] == (world.remote.name, own)
                assert reached(world.n1, address, port, protocol).server == world.remote.name
            assert reached(world.remote, own, PORT, protocol).source == world.remote.address(family)
            assert reached(world.client, world.n2.address(family), PORT, protocol).server == world.n2.name
            assert (
                reached(world.outside, world.n1.address(family), service.node_port).server
                == world.remote.name
            )
        masqueraded, own_source = (
            reached(host, world.internet[family]).source for host in (world.client, world.n1)
        )
        assert masqueraded == own_source


def check_both_ways(world):
    """Check the basics from each of the two nodes, which may run different backends."""
    mirrored = copy.copy(world)
    mirrored.n1, mirrored.n2, mirrored.client, mirrored.remote = (
        world.n2,
        world.n1,
        world.remote,
        world.client,
    )
    check_basics(world)
    check_basics(mirrored)


def all_traffic(world):
    service = world.service(world.neighbour, world.remote)
    return steady_traffic(untranslated_paths(world) + translated_paths(world, service))
