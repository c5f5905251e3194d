"""The flow table as a whole: its array, and the extra slots beyond that."""

from collections.abc import Iterator, Mapping
from typing import Any

from dataplane.ebpf.map_sizes import extra_slots_for
from dataplane.ebpf.maps import Map
from dataplane.layout import CONSTANTS, MAPS

INDEXES = ("flow_index", "flow_index_extra")
EXTRA_PARTS = ("flows_extra", "flow_index_extra", "extra_usage", "flow_shares")


def capacity(maps: Mapping[str, Map]) -> int:
    return maps["flows"].capacity + maps["flows_extra"].capacity


def count(maps: Mapping[str, Map]) -> int:
    in_array = sum(1 for _ in maps["flow_index"].raw_items()) // 2
    return in_array + int(maps["extra_usage"].get(0)["flows"])


def all_slots(maps: Mapping[str, Map]) -> range:
    return range(maps["flows"].capacity + extra_slots_for(maps["flows_extra"].capacity))


def drawn_extra_slots(maps: Mapping[str, Map]) -> range:
    """The extra slots among which new flows now choose. It is empty while no extra slot is in use."""
    used, first = maps["extra_usage"].get(0)["flows"], maps["flows"].capacity
    return all_slots(maps)[first : first + 2 * used + CONSTANTS["LEAST_EXTRA_SPREAD"] if used else first]


def live_slots(maps: Mapping[str, Map]) -> Iterator[int]:
    decode = MAPS["flow_index"].value.decode
    for name in INDEXES:
        yield from sorted({decode(value)["slot"] for _, value in maps[name].raw_items()})


def holder_of(maps: Mapping[str, Map], slot: int) -> Map:
    """The map that holds this slot."""
    return maps["flows" if slot < maps["flows"].capacity else "flows_extra"]


def entries(maps: Mapping[str, Map]) -> Iterator[tuple[int, Any]]:
    flows = ((slot, holder_of(maps, slot).get(slot)) for slot in live_slots(maps))
    return ((slot, flow) for slot, flow in flows if flow)
