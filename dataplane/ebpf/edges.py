"""Taking the sums of who talked to whom out of the maps. bpf/lib/edges.h writes them."""

import time
from collections.abc import Mapping

from dataplane.ebpf.maps import Map
from dataplane.layout import find_field, packer
from dataplane.observation import EdgeKey, Edges, EdgeSums

_KEY = packer("struct edge_key", *EdgeKey._fields)
_SUMS = packer("struct edge_sums", *EdgeSums._fields)
_GENERATION_OFFSET, _ = find_field("struct edge_key", "generation")
# A program that has read the generation is done within microseconds.
_GRACE_SECONDS = 0.02


def take_edges(maps: Mapping[str, Map]) -> Edges:
    """Moves the programs on to the other generation, and empties the one that they have left."""
    edges, counts = maps["edges"], maps["edge_counts"]
    if not (counts.get(0) or counts.get(1)):
        return []
    left = maps["edge_generation"].get(0)
    maps["edge_generation"].put(0, 1 - left)
    time.sleep(_GRACE_SECONDS)
    taken = {key: sums for key, sums in edges.raw_items() if key[_GENERATION_OFFSET] == left}
    edges.delete_all(taken)
    counts.put(left, 0)
    return [(EdgeKey(*_KEY.unpack(key)), EdgeSums(*_SUMS.unpack(sums))) for key, sums in taken.items()]
