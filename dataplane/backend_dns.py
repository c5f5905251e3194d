"""What DNS needs of a backend. Times are nanoseconds of the monotonic clock."""

from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from dataplane.addresses import Address
from dataplane.observation import Histogram


class DnsReply(NamedTuple):
    """A reply on its way to a local pod, whose address is in the form of a flow record's.

    `query` is the cache's key for the query that it answers, or empty if it must not be learned.
    """

    received: int
    client: bytes
    message: bytes
    query: bytes = b""
    server: bytes = b""


class DnsQuery(NamedTuple):
    """A query that the cache has a key for.

    `message` has the ID 0, and its name in lower case. The answer to a shared query is served to every pod.
    """

    server: Address
    message: bytes
    is_shared: bool


class CachedAnswer(NamedTuple):
    """A reply, taken apart. Offsets count from the start of `records`, which follow the question.

    `addresses` gives the offset of each address of the final set, and `address_size` their size.
    """

    header: bytes
    records: bytes
    ttl_offsets: list[int]
    addresses: list[int]
    address_size: int
    name_id: int


class StoredAnswer(NamedTuple):
    """An answer as it is read back from the kernel."""

    key: bytes
    header: bytes
    records: bytes
    expires: int


class LookupTimes(NamedTuple):
    """When a client first and last looked a name up.

    `lifetime` is for how many seconds after that a rule with the name allows the address. It is 0 unless the
    answer was the configured server's.
    """

    first: int
    last: int
    lifetime: int = 0


class Statistics(NamedTuple):
    """The cache's hits and misses, and how long the servers took to answer the misses."""

    hits: int
    misses: int
    upstream: Histogram


class Tap(Protocol):
    """A source of copies of the DNS replies that go to local pods."""

    def start(self, deliver: Callable[[list[DnsReply]], None]) -> None:
        """Calls `deliver` from a thread of its own, which it may hold up: replies are then lost."""


class KernelCache(Protocol):
    """The answers that the kernel serves to pods by itself."""

    capacity: int

    def set_servers(self, servers: Collection[Address], is_shared: bool) -> None:
        """Sets whose answers are cached, and whether pods share them."""

    def query_of(self, key: bytes) -> DnsQuery:
        """Decodes a key."""

    def put(self, key: bytes, answer: CachedAnswer, learned: int, expires: int) -> bool:
        """Stores an answer. Returns False if it does not fit."""

    def delete(self, key: bytes) -> None: ...

    def stored(self) -> list[StoredAnswer]:
        """Lists all answers, including expired ones, which are no longer served."""

    def hits(self, client: bytes, name_id: int) -> LookupTimes | None:
        """When the cache has answered this client for this name, if it has."""

    def statistics(self) -> Statistics: ...
