"""What a cluster does with a scenario's probes, in terms that mean the same in every cluster."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice, repeat
from typing import NamedTuple

from control.lab.traffic import EchoServer, ask
from tests.harness.probes import outcome
from tests.harness.services.scenario import HOSTS, OTHER_PORT
from tests.harness.world import is_address_of

REFUSED, DROPPED = "refused", "dropped"

_PATIENCE = 5.0
# kube-proxy's refusal may find a socket still busy connecting, which then learns it from its second SYN.
_SILENCES = (0.2, 1.5)
_CHANCE_OF_A_MISS = 1e-7
_SOME_CONNECTIONS = 8
# Not ephemeral ones: a datagram that reused a port would follow a flow from before the affinity.
_fresh_ports = cycle(range(20000, 30000))


class Observation(NamedTuple):
    """What each probe met: REFUSED, DROPPED, or the set of who answered and whose address it saw."""

    plain: dict
    sticky: dict


def observe(world, scenario, oracle=None):
    with ExitStack() as stack:
        for name in HOSTS:
            stack.enter_context(EchoServer(getattr(world, name), OTHER_PORT, f"{name}:{OTHER_PORT}"))
        world.publish(*scenario.manifests)
        plain = _failures(world, scenario.probes)
        answered = [probe for probe in scenario.probes if probe not in plain]
        plain |= {probe: _sample(world, probe, oracle and oracle.plain[probe]) for probe in answered}
        world.publish(*scenario.sticky)
        names = {service["metadata"]["name"] for service in scenario.sticky}
        sticky = {
            p: _answers(world, p, islice(_fresh_ports, _SOME_CONNECTIONS))
            for p in answered
            if p.service in names
        }
    return Observation(plain, sticky)


def _failures(world, probes):
    """Find the probes that fail, all at once. On a busy machine, only a silence that repeats is a drop."""

    def attempt(probe, timeout):
        return outcome(getattr(world, probe.client), probe.address, probe.port, probe.protocol, timeout)

    found = dict.fromkeys(probes, DROPPED)
    with ThreadPoolExecutor(len(probes)) as pool:
        for timeout in _SILENCES:
            silent = [probe for probe in probes if found[probe] == DROPPED]
            found.update(zip(silent, pool.map(attempt, silent, repeat(timeout)), strict=True))
    return {probe: result for probe, result in found.items() if result in (REFUSED, DROPPED)}


def _sample(world, probe, expected):
    """Connect until chance can hide no server, or until as many have answered as the oracle found."""
    enough = len(expected) if isinstance(expected, set) else probe.usable
    most = _SOME_CONNECTIONS
    if probe.usable > 1:
        most = math.ceil(math.log(_CHANCE_OF_A_MISS / probe.usable, 1 - 1 / probe.usable))
    seen = set()
    for _ in range(0, most, _SOME_CONNECTIONS):
        seen |= _answers(world, probe, [0] * _SOME_CONNECTIONS)
        if len(dict(seen)) >= enough:
            break
    return seen


def _answers(world, probe, source_ports):
    seen, client = set(), getattr(world, probe.client)
    for port in source_ports:
        try:
            answer = ask(
                client, probe.address, probe.port, probe.protocol, source_port=port, timeout=_PATIENCE
            )
        except OSError as error:
            return {(type(error).__name__, "")}
        seen.add((answer.server, answer.source))
    return {(server, _owner_of(world, source)) for server, source in seen}


def _owner_of(world, address):
    if address == "127.0.0.1":
        return "n1"
    nodes = (node.name for node in world.nodes if is_address_of(node, address))
    others = (name for name in HOSTS if address in getattr(world, name).addresses.values())
    return next(nodes, None) or next(others, address)
