"""Finds the records that several nodes have of one connection, and makes one record of them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from control.dpctl.output import Record
from control.flow_filter import is_denied

_SKEW_SECONDS = 5  # between the clocks of two nodes
_RETRYING_SECONDS = 130  # for which Linux repeats a SYN
_FIRST_RETRY_SECONDS = 2  # within which it has repeated it once
_MOST_HOPS = 8


class Ends(NamedTuple):
    """The addresses and ports of a connection at one point of its path. A missing port is 0."""

    client: tuple[str, int]
    server: tuple[str, int]
    protocol: str


class Sighting:
    """One node's record of a connection: how it came in, and how it went on.

    A remark is the record of a drop, or of what policy would have dropped.
    """

    def __init__(self, record: Record) -> None:
        def end(*names: str) -> tuple[str, int]:
            found = next(record[name] for name in names if name in record)
            return found["ip"], found.get("port", 0)

        self.record, self.node = record, record["node"]
        self.incoming = Ends(end("source"), end("destination"), record["protocol"])
        self.outgoing = Ends(
            end("translatedSource", "source"), end("backend", "destination"), record["protocol"]
        )
        self.is_remark = record["verdict"] != "forwarded" or "audit" in record
        self.is_ingress = record["direction"] == "ingress"
        self.start = datetime.fromisoformat(record["start"]).timestamp()
        self.end = datetime.fromisoformat(record["end"]).timestamp() if "end" in record else math.inf
        self.last_seen = self.end if "end" in record else self.start
        rule = record.get("policy"), record.get("policyRule")
        self.identity = self.node, record["start"], self.incoming, self.is_ingress, self.is_remark, rule

    def may_lead_to(self, later: "Sighting") -> bool:
        """Whether `later` can be this same connection: further along its path, or remarked on."""
        if self.is_remark:  # a client that gets no answer tries again
            is_repeated = later.is_remark and self.record["verdict"] != "rejected"
            is_earlier = (self.start, id(self)) < (later.start, id(later))
            return is_repeated and is_earlier and later.start - self.start < _RETRYING_SECONDS
        if later is self or not self.start - _SKEW_SECONDS <= later.start <= self.end + _SKEW_SECONDS:
            return False
        if later.is_remark and (later.node, later.incoming) == (self.node, self.incoming):
            return True
        goes_on = not self.is_ingress or self.outgoing != self.incoming
        return goes_on and later.is_ingress and later.incoming == self.outgoing


def group_by_connection(sightings: Iterable[Sighting]) -> list[list[Sighting]]:
    """Group the sightings. Each group is in the order of its path, and groups in the order of their start."""
    ordered = sorted({each.identity: each for each in sightings}.values(), key=lambda each: each.start)
    by_ends: dict[Ends, list[Sighting]] = defaultdict(list)
    for each in ordered:
        for ends in {each.incoming, each.outgoing}:
            by_ends[ends].append(each)
    parents: dict[Sighting, Sighting] = {}
    continued: set[Sighting] = set()  # a connection goes on to only one other node
    for each in ordered:
        candidates = (
            (other.is_remark, other.node != each.node, abs(other.start - each.start), number, other)
            for number, other in enumerate(by_ends[each.incoming])
            if other.may_lead_to(each) and (each.is_remark or other not in continued)
        )
        if best := min(candidates, default=None):
            parents[each] = best[-1]
            continued.update([] if each.is_remark else [best[-1]])
    groups: dict[Sighting, list[tuple[int, Sighting]]] = defaultdict(list)
    for each in ordered:
        root, hops = each, 0
        while root in parents and hops < _MOST_HOPS:
            root, hops = parents[root], hops + (not root.is_remark)
        groups[root].append((hops + (each is not root), each))
    # A remark counts no hop, and follows the record that led to it.
    in_order = (sorted(group, key=lambda entry: (entry[0], entry[1].is_remark)) for group in groups.values())
    return [[each for _, each in group] for group in in_order]


def combined(group: list[Sighting]) -> Record:
    """The first node's record, with what the others know: the backend, names, and policy's verdict."""
    first, *others = (each.record for each in group)
    record = {**first, "nodes": list(dict.fromkeys(each.node for each in group))}
    for other in others:
        if (
            "backend" in other
            and other["destination"]["ip"] == record.get("backend", record["destination"])["ip"]
        ):
            record["backend"] = other["backend"]
        for name in ("source", "destination", "backend"):
            if name in record:
                record[name] = _with_names_from(record[name], other)
        for name in ("handshakeSeconds", "retransmits"):
            if name in other:
                record.setdefault(name, other[name])
    for remark in (each for each in group[1:] if each.is_remark):
        _take_verdict(record, remark.record, was_overcome=_was_overcome(remark, group))
    return record


def _was_overcome(remark: Sighting, group: list[Sighting]) -> bool:
    """Whether a drop was of a first attempt, and the connection got through with a later one."""
    first = group[0]
    if "audit" in remark.record or not first.record.get("answered"):
        return False
    if passed := [each for each in group if each.node == remark.node and not each.is_remark]:
        return passed[0].start > remark.start
    return remark.start - first.start <= max(first.record.get("handshakeSeconds", 0), _FIRST_RETRY_SECONDS)


def _with_names_from(end: Record, other: Record) -> Record:
    """An end, with the names that another node has for the same address and port."""
    for name in ("source", "destination", "backend"):
        if name in other and (other[name]["ip"], other[name].get("port")) == (end["ip"], end.get("port")):
            if "service" in other[name]:  # at a node port of the other node's
                return {**other[name], **({"dns": end["dns"]} if "dns" in end else {})}
            if not end.keys() & {"service", "pod"}:
                return {**end, **other[name]}
    return end


def _take_verdict(record: Record, remark: Record, *, was_overcome: bool) -> None:
    """Add a remark to a record. The first drop that lasted counts, or else the first remark on policy."""
    is_minor = was_overcome or "audit" in remark
    if record["verdict"] != "forwarded" or (is_minor and (is_denied(record) or not is_denied(remark))):
        return
    for name in ("audit", "deniedAtFirst", "policy", "policyRule"):
        record.pop(name, None)
    record.update({name: remark[name] for name in ("audit", "policy", "policyRule") if name in remark})
    if was_overcome:
        record["deniedAtFirst"] = True
    elif "audit" not in remark:
        record.update(verdict=remark["verdict"], dropReason=remark["dropReason"])
        record.setdefault("end", remark["end"])
        record.pop("endReason", None)
        record.pop("refused", None)
