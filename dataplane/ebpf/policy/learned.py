"""The eBPF backend's addresses for rules with domain names. bpf/lib/dns_reply.h learns most of them."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from dataplane.addresses import Address
from dataplane.domain_names import Learned, LearnedAddresses, NamespaceOf, ReadLearned, pattern_id
from dataplane.ebpf import syscall
from dataplane.ebpf.load.loader import Datapath
from dataplane.ebpf.maps import Map, MapFullError, fullness_of
from dataplane.ebpf.policy.patterns import pattern_entries, table_of
from dataplane.ebpf.ring import HEADER_SIZE
from dataplane.errors import DataplaneError
from dataplane.kernel.links import index_of
from dataplane.layout import CONSTANTS, TYPES, find_field, packer
from dataplane.policy.names.answers import learn_from
from dataplane.policy.names.reassembly import Piece, Reassembler
from dataplane.policy_state import Subject
from dataplane.problems import Problems

_PIECE = packer(
    "struct dns_piece",
    *("received", "ifindex", "datagram", "position", "length", "client_port", "protocol", "is_syn", "data"),
    header=HEADER_SIZE,
)
_TEACH = packer("struct teach_request", "ifindex", "learned.address", "learned.pattern", "learned.expires")
_KEY = packer("struct learned_key", "ifindex", "bucket")
_WAY = packer("struct learned_address", "address", "pattern", "expires")
_FIRST_WAY, _ = find_field("struct learned_bucket", "ways")
_NUMBER = TYPES["u32"]


class KernelLearnedAddresses:
    """Tells the programs which pods learn what, and reads for them the replies that they cannot.

    `beside` is told everything too. It serves the nftables table that judges beside another proxy.
    """

    def __init__(self, datapath: Datapath, problems: Problems, beside: LearnedAddresses | None) -> None:
        self._datapath, self._maps, self._problems, self._beside = datapath, datapath.maps, problems, beside
        self._ifindexes: dict[str, int] = {}
        self._patterns: dict[str, frozenset[str]] = {}
        self._is_written = False
        self._servers: tuple[frozenset[Address], int] | None = None
        self._has_servers = threading.Event()

    def start(self, on_learned: Callable[[list[Learned]], None], namespace_of: NamespaceOf) -> None:
        threading.Thread(target=self._read_pieces, name="dns-pieces", daemon=True).start()
        if self._beside:
            self._beside.start(on_learned, namespace_of)

    def set_servers(self, servers: Collection[Address], least_seconds: int) -> None:
        if self._beside:
            self._beside.set_servers(servers, least_seconds)
        if (wanted := (frozenset(servers), least_seconds)) != self._servers:
            listed = self._maps["name_servers"]
            try:
                _replace(
                    listed, {listed.spec.key.encode(each): _NUMBER.encode(least_seconds) for each in servers}
                )
                self._problems.clear(listed.spec.name)
            except MapFullError:
                self._problems.set(listed.spec.name, fullness_of(listed, "some servers teach no addresses"))
            self._servers = wanted
            self._has_servers.set()

    def add(self, entries: Iterable[Learned]) -> None:
        self._teach(entries := list(entries))
        if self._beside:
            self._beside.add(entries)

    def read(self, link: str, patterns: Collection[str]) -> list[Learned]:
        return _read(self._maps["learned"], link, self._ifindexes.get(link, 0), patterns)

    def set_link(self, name: str, ifindex: int | None) -> None:
        former = self._ifindexes.pop(name, None)
        if ifindex:
            self._ifindexes[name] = ifindex
        if name in self._patterns and former != ifindex:
            self._is_written = False

    def update(self, subjects: Mapping[str, Subject | None]) -> None:
        """Follow the pods' patterns. The first call gives all of them."""
        for link, subject in subjects.items():
            patterns = subject.patterns if subject else frozenset()
            if patterns != self._patterns.get(link, frozenset()):
                self._patterns[link], self._is_written = patterns, False
        if not self._is_written:
            self._patterns = {link: patterns for link, patterns in self._patterns.items() if patterns}
            self._write_patterns()
            self._is_written = True

    def forget_departed_pods(self) -> None:
        """Call it only once all pods are known. An ifindex is not used again, so there is no hurry."""
        learned, present = self._maps["learned"], set(self._ifindexes.values())
        keys = [key for key, _ in learned.raw_items()]
        learned.delete_all(gone := [key for key in keys if _KEY.unpack(key)[0] not in present])
        shortage = fullness_of(learned, "pods cannot reach some addresses that their domain names allow")
        self._problems.set("learned", *([shortage] if len(keys) - len(gone) >= learned.limit else []))

    def _write_patterns(self) -> None:
        entries: dict[bytes, bytes] = {}
        for patterns in set(self._patterns.values()):
            entries |= pattern_entries(patterns)
        tables = {
            _NUMBER.encode(self._ifindexes[link]): _NUMBER.encode(table_of(patterns))
            for link, patterns in self._patterns.items()
            if link in self._ifindexes
        }
        self._maps["patterns"].write_all(entries)  # before any pod is pointed at them
        _replace(self._maps["pattern_tables"], tables)
        _replace(self._maps["patterns"], entries)

    def _teach(self, entries: list[Learned]) -> None:
        program = self._datapath.programs["teach"].descriptor
        for link, pattern, address, expires in entries:
            if ifindex := self._ifindexes.get(link):
                syscall.test_run(program, _TEACH.pack(ifindex, address, pattern_id(pattern), expires))

    def _read_pieces(self) -> None:
        ring, reassembler = self._datapath.open_ring("dns_pieces", _PIECE.size), Reassembler()
        self._has_servers.wait()
        while True:
            ring.wait()
            if not self._is_written:  # as at the start, when the ring has what came while no agent ran
                time.sleep(0.1)
                continue
            links = {ifindex: link for link, ifindex in self._ifindexes.copy().items()}
            least_seconds = self._servers[1] if self._servers else 0
            for received, ifindex, datagram, position, length, *rest, data in _PIECE.iter_unpack(ring.take()):
                if patterns := self._patterns.get(link := links.get(ifindex, "")):
                    for message in reassembler.add(link, Piece(datagram, position, data[:length], *rest)):
                        with suppress(OSError):  # the pod then looks the name up again, or fails
                            self._teach(learn_from(message, link, patterns, received // 10**9, least_seconds))


@contextmanager
def left_by_programs(root: Path) -> Iterator[ReadLearned]:
    """Opens what an earlier agent's programs have learned. It stays readable while those are removed."""
    try:
        learned = Map(root, "learned")
    except (DataplaneError, OSError):  # there are none, or they are of a release that learns nothing
        yield lambda link, patterns: []
        return
    with closing(learned):
        yield lambda link, patterns: _read(learned, link, index_of(link), patterns)


def _read(learned: Map, link: str, ifindex: int, patterns: Collection[str]) -> list[Learned]:
    if not (patterns and ifindex):
        return []
    by_id, keys = {pattern_id(each): each for each in patterns}, range(CONSTANTS["LEARNED_BUCKETS"])
    buckets = filter(None, (learned.get_raw(_KEY.pack(ifindex, each)) for each in keys))
    return [
        Learned(link, by_id[number], address, expires)
        for bucket in buckets
        for address, number, expires in _WAY.iter_unpack(bucket[_FIRST_WAY:])
        if number in by_id
    ]


def _replace(pinned: Map, entries: Mapping[bytes, bytes]) -> None:
    held = dict(pinned.raw_items())
    pinned.delete_all(held.keys() - entries.keys())
    pinned.write_all({key: value for key, value in entries.items() if held.get(key) != value})
