"""The networks that are compared. Each gets a cluster of its own, with the same wiring."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from bench import full_maps
from control.lab.cluster import Lab
from tests.harness.lab import incumbent

BASELINE = "incumbent"


class Contender(NamedTuple):
    """One way to network a cluster, such as the agent or kube-proxy.

    `stack_forwards` and `tunnels` are claims about traffic between pods, which each run checks.
    """

    name: str
    cluster: Callable[[], AbstractContextManager[Lab]]
    stack_forwards: bool
    tunnels: bool = False
    has_pods: bool = True


def agents(*flags: str) -> Callable[[], Lab]:
    return lambda: Lab(2, agent_args=flags)


def incumbents(*, tunnels: bool = False) -> tuple[Contender, ...]:
    return tuple(
        Contender(mode, partial(incumbent.cluster, mode=mode, tunnels=tunnels), True, tunnels)
        for mode in incumbent.PROXY_MODES
    )


def backends(*, tunnels: bool = False) -> tuple[Contender, ...]:
    routing = ["--routing=vxlan"] if tunnels else []
    return (
        Contender("agent", agents("--backend=ebpf", *routing), False, tunnels),
        Contender("fallback", agents("--backend=netlink", *routing), True, tunnels),
    )


AGENT = backends()[0]
CROWDED_AGENT = Contender("crowded", full_maps.cluster, stack_forwards=False)
NODE_TO_NODE = Contender("node-to-node", lambda: Lab(2, agents=False), stack_forwards=False, has_pods=False)
