"""Many agents' worth of answers: the agent's own formatter, filters and store, fed with made-up traffic."""

import random
import time
from collections import defaultdict
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import msgspec

from control.agent.flows.formatter import Formatter
from control.agent.flows.selection import Selection
from control.agent.graph.naming import EdgeNamer
from control.agent.graph.store import GraphStore
from control.dpctl.client import Agent, Chunks
from control.graph_edges import Counts, Edge, NodeGraph
from control.lab import objects
from control.model.names import Name, Names
from control.model.objects import Pod
from dataplane.addresses import NO_ADDRESS, encode_address
from dataplane.limits import Limits
from dataplane.observation import CLIENTS, DROP_REASONS, END_REASONS, OUTCOMES, RECORD, EdgeKey
from dataplane.policy_state import Rule, RuleAction
from dataplane.state import FrontendKey, Peer, Protocol

PORT, TARGET_PORT = 80, 8080

_LOCAL, _CLUSTER = map(CLIENTS.index, ("local", "cluster"))
_DENIED = OUTCOMES.index("dropped"), DROP_REASONS.index("policy_denied"), 1  # the outcome, reason and rule
_CLOSED = END_REASONS.index("closed")
_DENIED_ONE_IN = 150
_RULE = Rule(RuleAction.DENY, "NetworkPolicy team-0/default-deny", "ingress isolation")

_Made = list[tuple[int, int]]  # connections, each a time and a source port


class MadeUpAgent(Agent):
    """Answers the queries of `flows` and `graph` as an agent that has seen the traffic given to `see`."""

    def __init__(self, name: str, peer: Peer, names: Names) -> None:
        super().__init__()
        self.name, self.peer = name, peer
        self._records: list[tuple[int, bytes]] = []
        self._sums: dict[Edge, Counts] = defaultdict(Counts)
        self._formatter = Formatter(name, names, lambda *_: None, lambda _: _RULE)
        self._namer = EdgeNamer(name, names, lambda *_: None, lambda _: _RULE)

    def see(self, key: EdgeKey, connections: _Made, *, is_answered: bool = True) -> None:
        is_denied = key.outcome != 0
        for when, port in connections:
            ends = *key[:3], NO_ADDRESS, port, key.destination_port, key.backend_port, 0
            counts = (1, 60, 0, 0) if is_denied or not is_answered else (6, 500, 5, 900)
            facts = key.protocol, key.client, key.outcome, 0 if is_denied else _CLOSED, key.drop_reason
            self._records.append(
                (when, RECORD.pack(when, when + 10**6, *counts, *ends, *facts, 0, 0, 0, key.rule))
            )
        edge = self._namer.edge_of(key, when)
        assert edge
        now, unanswered = int(time.time()), 0 if is_answered or is_denied else len(connections)
        sums = Counts(
            len(connections), unanswered, bytes=1400, last_answered=now * is_answered, last_seen=now
        )
        self._sums[edge] = self._sums[edge].plus(sums)

    def finish(self) -> None:
        self._recent = b"".join(record for _, record in sorted(self._records)[-Limits.recent_records :])
        self._store, self._records = GraphStore(Path(":memory:"), Limits(), int(time.time())), []
        self._store.add(self._sums)

    def send(self, request: bytes, timeout: float) -> Chunks:
        result: object
        name, _, arguments = request.partition(b" ")
        if name == b"own-node":
            result = {
                "addresses": [*map(str, self.peer.addresses)],
                "podCIDRs": [*map(str, self.peer.pod_cidrs)],
            }
        elif name == b"graph":
            edges = [(msgspec.Raw(edge), counts) for edge, counts in self._store.read(0)]
            result = NodeGraph(self.name, self._store.since, edges)
        elif name in (b"flows", b"active-flows"):
            selection = Selection(self._formatter, msgspec.json.decode(arguments))
            yield b"".join([b'{"result":null}\n', *selection.past(self._recent if name == b"flows" else b"")])
            return
        else:
            yield msgspec.json.encode({"error": f"a made-up agent cannot answer {name.decode()}"})
            return
        yield msgspec.json.encode({"result": result})


_Pod = tuple[MadeUpAgent, bytes]  # its node's agent, and its address


class MadeUpCluster:
    """Workloads that each call some Services, mostly of their own namespace. A few calls are denied.

    `connections` and `denied` count what was made.
    """

    def __init__(
        self,
        nodes: int,
        workloads: int,
        namespaces: int,
        replicas: int = 1,
        calls: int = 2,
        connections_per_call: int = 1,
    ) -> None:
        chance, names = random.Random(1), Names("", Limits(), lambda: 0)
        self.agents: dict[str, MadeUpAgent] = {}
        for number in range(nodes):
            peer = Peer(
                (IPv4Address("192.168.0.1") + number,),
                (IPv4Network(f"10.{100 + number // 250}.{number % 250}.0/24"),),
            )
            names.nodes.set_node(name := f"worker-{number}", peer)
            self.agents[name] = MadeUpAgent(name, peer, names)
        pods = self._add_workloads(names, workloads, namespaces, replicas)
        self.connections = self.denied = 0
        now = time.monotonic_ns() - 10 * 10**9
        for client, own_pods in enumerate(pods):
            near = range(client % namespaces, workloads, namespaces)
            servers = {
                chance.choice(near if chance.random() < 0.8 else range(workloads)) for _ in range(calls)
            }
            for server in sorted(servers - {client}):
                is_denied = chance.randrange(_DENIED_ONE_IN) == 0
                for pod in own_pods:
                    made = [
                        (now - chance.randrange(600 * 10**9) % now, chance.randrange(32768, 61000))
                        for _ in range(connections_per_call)
                    ]
                    self._connect(pod, _cluster_ip(server), chance.choice(pods[server]), made, is_denied)
        for agent in self.agents.values():
            agent.finish()

    def _add_workloads(
        self, names: Names, workloads: int, namespaces: int, replicas: int
    ) -> list[list[_Pod]]:
        agents = list(self.agents.values())
        pods: list[list[_Pod]] = []
        for workload in range(workloads):
            name = Name(f"team-{workload % namespaces}", f"service-{workload}")
            names.set_service(FrontendKey(_cluster_ip(workload), PORT, Protocol.TCP), name)
            pods.append([])
            for number in range(workload * replicas, (workload + 1) * replicas):
                agent = agents[number % len(agents)]
                address = agent.peer.pod_cidrs[0][2 + number // len(agents)]
                labels, controller = {"pod-template-hash": "5d4f8"}, f"ReplicaSet/{name.name}-5d4f8"
                pod = objects.pod(
                    f"{name.name}-{number}",
                    agent.name,
                    [str(address)],
                    name.namespace,
                    labels,
                    controller=controller,
                )
                names.set_pod(Name(name.namespace, pod["metadata"]["name"]), msgspec.convert(pod, Pod))
                pods[-1].append((agent, encode_address(address)))
        return pods

    def _connect(
        self, client: _Pod, cluster_ip: IPv4Address, server: _Pod, made: _Made, is_denied: bool
    ) -> None:
        (near, source), (far, backend) = client, server
        verdict, passed = _DENIED if is_denied else (0, 0, 0), (0, 0, 0)
        dialled = source, encode_address(cluster_ip), backend, PORT, TARGET_PORT, Protocol.TCP, _LOCAL
        near.see(
            EdgeKey(*dialled, *(verdict if near is far else passed), False), made, is_answered=not is_denied
        )
        if near is not far:
            far.see(
                EdgeKey(source, backend, NO_ADDRESS, TARGET_PORT, 0, Protocol.TCP, _CLUSTER, *verdict, False),
                made,
            )
        self.connections += len(made)
        self.denied += len(made) * is_denied


def _cluster_ip(workload: int) -> IPv4Address:
    return IPv4Address("10.96.1.0") + workload
