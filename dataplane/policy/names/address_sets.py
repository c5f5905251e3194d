"""The learned addresses of the node's nftables policy table.

The agent learns an address only after its reply has reached the pod, so the first packet to it usually comes
too early and is dropped. That is no denial of policy's, so it is sent again, and kept out of the records
and counts.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from dataplane.addresses import NO_ADDRESS, Address, decode_address, encode_address
from dataplane.domain_names import Learned, NamespaceOf
from dataplane.drops.counters import DropCounters
from dataplane.drops.rules import denial_name
from dataplane.kernel.netfilter import nflog, nfnetlink
from dataplane.limits import Limits
from dataplane.observation import OUTCOMES, RECORD, Record
from dataplane.policy.chains import POLICY_DENIED
from dataplane.policy.names import tap
from dataplane.policy.names.answers import learn_from
from dataplane.policy.names.early_packets import EarlyPackets, send_again
from dataplane.policy.names.pod_addresses import NameList, PodAddresses
from dataplane.policy.names.reassembly import Reassembler
from dataplane.policy_state import (
    Group,
    PolicyState,
    Prefix,
    Rule,
    Ruleset,
    Subject,
    deciding_rule,
    host_prefix,
    network_of,
)
from dataplane.problems import Problems

_BATCH, _BUFFER_SIZE = 256, 8 << 20
_PAUSE_SECONDS = 0.05  # between two urgent writes, each of which runs nft
_PRUNING_SECONDS, _WORTH_PRUNING = 300, 256
_READ_REPLIES = "read DNS replies"


class AddressSets:
    """The `LearnedAddresses` of a policy table. `alert` asks the loop's thread to call `take_commands`."""

    def __init__(self, problems: Problems, limits: Limits) -> None:
        self._problems, self._most = problems, limits.netlink_learned
        self.servers: frozenset[Address] = frozenset()
        self.alert: Callable[[], None] = lambda: None
        self._on_learned: Callable[[list[Learned]], None] = lambda _: None
        self._least_seconds, self._pruning_due = 0, time.monotonic() + _PRUNING_SECONDS
        self._pods: dict[str, PodAddresses] = {}
        self._learning: dict[bytes, tuple[str, PodAddresses]] = {}  # the pods with patterns, by address
        self._state = PolicyState()
        self._listener: nfnetlink.Listener | None = None
        self._namespace_of: NamespaceOf = lambda _: None
        self._reassembler, self._early = Reassembler(), EarlyPackets()
        self._lock, self._reading = threading.Lock(), threading.Lock()
        self._is_urgent = threading.Event()

    @property
    def is_in_use(self) -> bool:
        return bool(self._learning)

    def start(self, on_learned: Callable[[list[Learned]], None], namespace_of: NamespaceOf) -> None:
        self._on_learned, self._namespace_of = on_learned, namespace_of

    def set_servers(self, servers: Collection[Address], least_seconds: int) -> None:
        self._least_seconds = least_seconds
        if frozenset(servers) != self.servers:
            self.servers = frozenset(servers)
            self.alert()

    def add(self, entries: Iterable[Learned]) -> None:
        self._learn(entries := list(entries))
        if entries:
            self._on_learned(entries)

    def read(self, link: str, patterns: Collection[str]) -> list[Learned]:
        with self._lock:
            held = self._pods[link].expiries if link in self._pods else {}
            return [
                Learned(link, pattern, address, expires)
                for address, by_pattern in held.items()
                for pattern, expires in by_pattern.items()
                if pattern in patterns
            ]

    def set_pod(self, link: str, addresses: tuple[Address, ...]) -> None:
        """A pod without addresses has gone. Its elements go with the next write, which any new pod needs."""
        with self._lock:
            pod = self._pods.setdefault(link, PodAddresses())
            pod.own = addresses
            pod.set_subject(self._state.subjects.get(link, Subject()))
            if not addresses:
                pod.forget(list(pod.expiries))
            self._index()

    def follow(self, state: PolicyState, changed_links: Iterable[str]) -> None:
        with self._lock:
            self._state = state
            for link in filter(self._pods.__contains__, changed_links):
                self._pods[link].set_subject(state.subjects.get(link, Subject()))
            self._index()

    def take_commands(self, existing: Collection[NameList]) -> str:
        """The commands that end a transaction. The sets of the `existing` lists were there before it."""
        if self._learning and not self._listener:
            self._listen()
        self._prune()
        with self._lock:
            commands = "".join(pod.take_commands(existing) for pod in self._pods.values())
            self._pods = {link: pod for link, pod in self._pods.items() if not pod.is_unused}
            return commands

    def send_early_packets(self) -> None:
        """Call it once the kernel has all commands that were taken."""
        with self._lock:
            due = self._early.take(
                lambda link, server: link not in self._pods or self._pods[link].is_written(server)
            )
        for link, packets in due.items():
            if namespace := self._namespace_of(link):
                send_again(namespace, packets)

    def allowing_rule(self, client: bytes, server: bytes, protocol: int, port: int, opened: int) -> int:
        """The id for a flow record if a rule with domain names has allowed the connection, or else 0."""
        if (found := self._learning.get(client)) is None:
            return 0
        rule = self._judge(found[1], found[1].subject.egress, server, protocol, port, opened)
        return rule.id_for(rule.domain_names[0]) if rule and rule.domain_names else 0

    def without_early_denials(self, records: list[bytes], counters: DropCounters) -> bytes:
        """Joins the records of drops, but for those that an address's reply has only just overtaken."""
        if not (self._learning and any(records)):
            return b"".join(records)
        self._read_replies()
        kept = []
        for packed in filter(None, records):
            if not self._is_early(record := Record._make(RECORD.unpack(packed))):
                kept.append(packed)
                continue
            counters.discount(denial_name(record.rule))
            if OUTCOMES[record.outcome] == "dropped":
                counters.discount(POLICY_DENIED)
        return b"".join(kept)

    def _is_early(self, record: Record) -> bool:
        if not record.rule or (found := self._learning.get(record.source)) is None:
            return False
        pod, is_translated = found[1], record.backend != NO_ADDRESS
        server, port = (
            (record.backend, record.backend_port)
            if is_translated
            else (record.destination, record.destination_port)
        )
        for ruleset in (pod.subject.egress, pod.subject.audited_egress):
            if any(rule.id == record.rule for tier in ruleset for rule in tier):
                rule = self._judge(pod, ruleset, server, record.protocol, port, record.started)
                return bool(rule and rule.domain_names)
        return False

    def _judge(
        self, pod: PodAddresses, ruleset: Ruleset, server: bytes, protocol: int, port: int, when: int
    ) -> Rule | None:
        with self._lock:
            names = [name for name, expires in pod.expiries.get(server, {}).items() if expires * 10**9 > when]
        if not (names and (address := decode_address(server))):
            return None
        return deciding_rule(ruleset, partial(_has_peer, self._state.groups, address), protocol, port, names)

    def _index(self) -> None:
        self._learning = {
            encode_address(address): (link, pod)
            for link, pod in self._pods.items()
            if pod.patterns
            for address in pod.own
        }

    def _learn(self, entries: list[Learned]) -> bool:
        with self._lock:
            pods = ((self._pods.get(each.link), each) for each in entries)
            return (
                sum(
                    pod.learn(each.address, each.pattern, each.expires)
                    for pod, each in pods
                    if pod and pod.own
                )
                > 0
            )

    def _prune(self) -> None:
        """Forgets what expires first in a pod that has too much, and now and then what has expired."""
        if is_due := (now := time.monotonic()) > self._pruning_due:
            self._pruning_due = now + _PRUNING_SECONDS
        for pod in self._pods.values():
            if len(pod.expiries) > self._most or (is_due and len(pod.expiries) > _WORTH_PRUNING):
                in_use = pod.in_use()
                with self._lock:
                    idle = [
                        (expires, address) for expires, address in pod.by_expiry() if address not in in_use
                    ]
                    excess = len(idle) - self._most * 7 // 8 if len(pod.expiries) > self._most else 0
                    pod.forget(
                        [address for n, (expires, address) in enumerate(idle) if n < excess or expires < now]
                    )

    def _listen(self) -> None:
        try:
            self._listener = listener = nflog.listen(tap.LOG_GROUP, _BUFFER_SIZE)
        except OSError as error:
            self._problems.set(
                _READ_REPLIES, f"domain names allow nothing: nflog group {tap.LOG_GROUP}: {error}"
            )
            return
        self._problems.clear(_READ_REPLIES)

        def read() -> None:
            while True:
                listener.wait()
                self._read_replies()

        def alert() -> None:
            while self._is_urgent.wait():
                self._is_urgent.clear()
                self.alert()
                time.sleep(_PAUSE_SECONDS)

        for work in (read, alert):
            threading.Thread(target=work, name="domain-names", daemon=True).start()

    def _read_replies(self) -> None:
        with self._reading:
            messages = self._listener.take(_BATCH, tap.LONGEST_MESSAGE) if self._listener else []
            entries: list[Learned] = []
            denials, now = [], time.monotonic_ns()
            for address, logged in tap.read_logged(messages):
                if (found := self._learning.get(address)) is None:
                    continue
                link, pod = found
                if isinstance(logged, tap.Denied):
                    denials.append((link, address, logged))
                    continue
                for reply in self._reassembler.add(link, logged):
                    entries += learn_from(reply, link, pod.patterns, now // 10**9, self._least_seconds)
            is_urgent = self._learn(entries)
            for link, address, (protocol, port, packet) in denials:
                if self.allowing_rule(address, packet.server, protocol, port, now):
                    with self._lock:
                        self._early.hold(link, packet)
                    is_urgent = True
        if is_urgent:
            self._is_urgent.set()
        if entries:
            self._on_learned(entries)


def _has_peer(groups: Mapping[Group, set[Prefix]], address: Address, rule: Rule) -> bool:
    def holds(group: Group) -> bool:
        members = groups.get(group, set())
        if group.of_networks:
            return any(address in network_of(each) for each in tuple(members))  # the loop may change them
        return host_prefix(address) in members

    return rule.peers is None or any(holds(group) and not (but and holds(but)) for group, but in rule.peers)
