"""The DNS maps, and the ring of replies."""

import threading
import time
from collections.abc import Callable, Collection
from itertools import pairwise

from dataplane.addresses import Address, decode_address
from dataplane.backend_dns import CachedAnswer, DnsQuery, DnsReply, LookupTimes, Statistics, StoredAnswer
from dataplane.ebpf.load.loader import Datapath
from dataplane.ebpf.maps import MapFullError, fullness_of
from dataplane.ebpf.ring import HEADER_SIZE
from dataplane.layout import CONSTANTS, ENUMS, TYPES, find_field, packer
from dataplane.observation import Histogram
from dataplane.problems import Problems

_QUERY, _ANSWER = TYPES["struct dns_query"], TYPES["struct dns_answer"]
_MAX_RECORDS = dict(_ANSWER.fields)["records"].size
_REPLY = packer(
    "struct dns_reply", "received", "client", "length", "question.query", "message", header=HEADER_SIZE
)
_NAME_LENGTH_OFFSET = find_field("struct dns_query", "name_length")[0]
_SERVER = slice(0, 16)  # of a query
_TYPE_AND_CLASS_SIZE = 4
_BATCH_SECONDS = 0.01


class KernelAnswers:
    """The eBPF backend's side of the DNS cache. It is both its `Tap` and its `KernelCache`."""

    def __init__(self, datapath: Datapath, problems: Problems) -> None:
        self._problems = problems
        self._maps, self._answers = datapath.maps, datapath.maps["dns_answers"]
        self._ring = datapath.open_ring("dns_replies", _REPLY.size)
        self.capacity = self._answers.capacity

    def start(self, deliver: Callable[[list[DnsReply]], None]) -> None:
        threading.Thread(target=self._run, args=(deliver,), name="dns", daemon=True).start()

    def take_replies(self) -> list[DnsReply]:
        return [
            DnsReply(
                received,
                client,
                message[:length],
                query if query[_NAME_LENGTH_OFFSET] else b"",
                query[_SERVER],
            )
            for received, client, length, query, message in _REPLY.iter_unpack(self._ring.take())
        ]

    def set_servers(self, servers: Collection[Address], is_shared: bool) -> None:
        listed = self._maps["dns_servers"]
        for address in {address for address, _ in listed.items()}.difference(servers):
            listed.delete(address)
        try:
            for address in servers:
                listed.put(address, CONSTANTS["DNS_SCOPE_NODE" if is_shared else "DNS_SCOPE_POD"])
        except MapFullError:
            self._problems.set(listed.spec.name, fullness_of(listed, "some servers' answers are not cached"))
        else:
            self._problems.clear(listed.spec.name)

    def query_of(self, key: bytes) -> DnsQuery:
        query = _QUERY.decode(key)
        trailer = query["trailer"] if query["header"][-1] else query["trailer"][:_TYPE_AND_CLASS_SIZE]
        message = bytes(2) + query["header"] + query["name"][: query["name_length"]] + trailer
        return DnsQuery(query["server"], message, is_shared=not query["pod"])

    def put(self, key: bytes, answer: CachedAnswer, learned: int, expires: int) -> bool:
        strides = {later - earlier for earlier, later in pairwise(answer.addresses)}
        if (
            len(answer.records) > _MAX_RECORDS
            or len(answer.ttl_offsets) > CONSTANTS["DNS_TIMED_RECORDS"]
            or len(strides) > 1
        ):
            return False
        value = {
            **answer._asdict(),
            "learned": learned,
            "expires": expires,
            "length": len(answer.records),
            "ttl_count": len(answer.ttl_offsets),
            "first_address": min(answer.addresses, default=0),
            "address_count": len(answer.addresses),
            "address_stride": min(strides, default=0),
        }
        try:
            self._answers.write_raw(key, _ANSWER.encode(value))
        except MapFullError:
            return False
        return True

    def delete(self, key: bytes) -> None:
        self._answers.write_raw(key, None)

    def stored(self) -> list[StoredAnswer]:
        values = ((key, _ANSWER.decode(value)) for key, value in self._answers.raw_items())
        return [
            StoredAnswer(key, v["header"], v["records"][: v["length"]], v["expires"]) for key, v in values
        ]

    def hits(self, client: bytes, name_id: int) -> LookupTimes | None:
        hit = self._maps["dns_hits"].get({"client": decode_address(client), "name_id": name_id})
        return LookupTimes(hit["first"], hit["last"]) if hit else None

    def statistics(self) -> Statistics:
        results = {
            name: self._maps["dns_results"].get(index) for index, name in enumerate(ENUMS["dns_result"])
        }
        upstream = Histogram(**self._maps["timings"].get(ENUMS["timing"].index("dns")))
        return Statistics(results["hit"], results["miss"], upstream)

    def _run(self, deliver: Callable[[list[DnsReply]], None]) -> None:
        while True:
            self._ring.wait()
            deliver(self.take_replies())
            time.sleep(_BATCH_SECONDS)  # so that a busy node wakes this thread once for many replies
