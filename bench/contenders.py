"""The networks that are compared. Each gets a cluster of its own, with the same wiring."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from bench import incumbent
from control.lab.cluster import Lab

BASELINE = "incumbent"


class Contender(NamedTuple):
    """`stack_forwards` is a claim that each run checks: whether the nodes' IP stacks route the traffic."""

    name: str
    cluster: Callable[[], AbstractContextManager[Lab]]
    has_pods: bool
    stack_forwards: bool


def agents(*flags: str) -> Callable[[], Lab]:
    return lambda: Lab(2, agent_args=flags)


CONTENDERS = (
    Contender(BASELINE, incumbent.cluster, has_pods=True, stack_forwards=True),
    Contender("agent", agents("--backend=ebpf"), has_pods=True, stack_forwards=False),
    Contender(
        "agent-vxlan", agents("--backend=ebpf", "--routing=vxlan"), has_pods=True, stack_forwards=False
    ),
    Contender("fallback", agents("--backend=netlink"), has_pods=True, stack_forwards=True),
    Contender("node-to-node", lambda: Lab(2, agents=False), has_pods=False, stack_forwards=False),
)
