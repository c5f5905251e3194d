"""The affinities that packets have written into the table."""

from collections.abc import Iterable
from itertools import islice

from dataplane.addresses import Address
from dataplane.kernel.netfilter.readback import Element, elements_of, number_in
from dataplane.limits import NETLINK_AFFINITIES
from dataplane.nftables.elements import Elements, additions, difference, no_elements
from dataplane.nftables.tokens import hash_of

_MAP = "affinity"


def current() -> Elements:
    """Each with the time that it has left, to be carried into a new table, which may hold fewer."""
    elements = no_elements()
    for entry in islice(elements_of(_MAP), NETLINK_AFFINITIES.value):
        if entry.milliseconds_left:
            seconds, milliseconds = divmod(entry.milliseconds_left, 1000)
            elements[_MAP][f"{_key(entry)} timeout {seconds}s{milliseconds}ms"] = str(number_in(entry.value))
    return elements


def forgetting(clients: Iterable[Address]) -> str:
    """The commands that end these clients' affinities."""
    hashes, elements = set(map(hash_of, clients)), no_elements()
    for entry in elements_of(_MAP):
        if _client(entry) in hashes:
            elements[_MAP][_key(entry)] = str(number_in(entry.value))
    # Adding first, since deleting one that has just expired would fail the transaction.
    return additions(elements) + difference(elements, no_elements())


def _client(entry: Element) -> int:
    return number_in(entry.key[:4])


def _key(entry: Element) -> str:
    return f"{_client(entry)} . {number_in(entry.key)}"
