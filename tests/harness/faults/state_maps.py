"""A node's BPF maps, as lines. Numbers that depend on history are replaced by what they stand for."""

from collections import defaultdict
from contextlib import closing
from itertools import takewhile

from dataplane.addresses import decode_address
from dataplane.ebpf import dump, flow_table
from dataplane.ebpf.maps import Map
from dataplane.ebpf.services import runs_of
from dataplane.layout import ENUMS, MAPS, TYPES
from tests.harness.node_contents import listed, unowned

_POLICY = ("policy_subjects", "policy_classes", "policy_tables", "policy_rulings")
_FLOW, _SIDE = TYPES["struct flow"], TYPES["struct side"]
_TAKEN = [bytes([ENUMS["slot_state"].index(state)]) for state in ("live", "busy")]
_HISTORY = ("generation", "policy_version")
# Counters, and what packets write and time removes. `stray_flows` looks at the flow table.
_PASSING = {
    *flow_table.EXTRA_PARTS,
    *("flows", "flow_index", "flow_cursor", "flow_layout", "affinities", "fragments"),
    *("edges", "edge_counts", "edge_generation"),
    *("drops", "denials", "traffic", "timings", "lost_records", "dns_questions", "dns_hits", "dns_results"),
}


def has_maps(node):
    return (node.bpffs_dir / MAPS["settings"].pin).exists()


def entries(node):
    if not has_maps(node):
        return set()
    held = {name: list(dump.entries(node.bpffs_dir, name)) for name in MAPS.keys() - _PASSING}
    names = {link["ifindex"]: link["ifname"] for link in listed(node, "ip", "link")}
    ((_, settings),) = held.pop("settings")
    lines = {*_frontends(held.pop("frontends"), dict(held.pop("backends")))}
    lines |= {*_policy(settings["policy_version"], *map(held.pop, _POLICY))}
    settings["tunnel_ifindex"] = names.get(settings["tunnel_ifindex"])
    lines |= {f"settings {field} {value}" for field, value in settings.items() if field not in _HISTORY}
    held["links"] = [(names.get(index, index), link) for index, link in held["links"]]
    return lines | {f"{name} {key} {value}" for name, items in held.items() for key, value in items}


def stray_flows(node):
    """The live slots that lack a key, the keys without a live slot, and the flows of pods that are gone."""
    if not has_maps(node):
        return set()
    is_unowned = unowned(node)
    # Traffic goes on, so only what is wrong twice counts.
    return _stray_flows(node, is_unowned) & _stray_flows(node, is_unowned)


def _stray_flows(node, is_unowned):
    """Look for stray flows in the raw bytes, since decoding every flow would take seconds."""
    state, number = _span(_FLOW, "state"), _span(MAPS["flow_index"].value, "slot")
    halves = [_span(_FLOW, "sides", side) for side in "01"]
    flows = [(slot, flow) for slot, flow in _raw(node, "flows", "flows_extra") if flow[state] in _TAKEN]
    keys = {(reference[number], key) for key, reference in _raw(node, *flow_table.INDEXES)}
    sides = [(slot, flow[half]) for slot, flow in flows for half in halves]
    key, pod, source = _span(_SIDE, "key"), _span(_SIDE, "pod"), _span(_SIDE, "key", "source")
    needed = {(slot, side[key]) for slot, side in sides}
    unmatched = {"stray": keys - needed, "missing": needed - keys}
    pods = {decode_address(each) for each in {side[source] for _, side in sides if any(side[pod])}}
    return {
        *(
            f"{fault} key {TYPES['struct tuple'].decode(raw)} of slot {slot.hex()}"
            for fault, pairs in unmatched.items()
            for slot, raw in pairs
        ),
        *(f"flow of {address}" for address in pods if is_unowned(address)),
    }


def _raw(node, *names):
    for name in names:
        with closing(Map(node.bpffs_dir, name)) as pinned:
            yield from pinned.raw_items()


def _span(layout, *path):
    start = 0
    for name in path:
        before = takewhile(lambda field, name=name: field[0] != name, layout.fields)
        start, layout = start + sum(field.size for _, field in before), dict(layout.fields)[name]
    return slice(start, start + layout.size)


def _frontends(frontends, backends):
    for key, value in frontends:
        runs = [[backends[index] for index in run] for run in runs_of(value)]
        yield f"frontends {key} { ({**value, 'insiders': runs[0], 'outsiders': runs[1]}) }"


def _policy(version, subjects, classes, tables, verdicts):
    """What each pod's rules do to each class of addresses, and every entry that nothing leads to."""
    for key, _ in (*subjects, *classes, *tables, *verdicts):
        if key["version"] != version:
            yield f"policy entry of another version {key}"
    members, rows, ports = defaultdict(list), defaultdict(dict), defaultdict(list)
    for key, number in classes:
        members[number].append(key["network"])
        yield f"policy_classes {key['network']}"
    for key, table in tables:
        is_usual = key["bits"] < 8 * (MAPS["policy_tables"].key.size - 4)
        rows[key["ruleset"]][None if is_usual else key["address_class"]] = table
    for key, verdict in verdicts:
        ports[key["port_table"]].append((key["bits"], key["protocol"], key["port"], *verdict.values()))
    in_use = {ruleset for _, subject in subjects for ruleset in subject["rulesets"]}
    yield from (f"policy_tables of no pod {rows[ruleset]}" for ruleset in rows.keys() - in_use)
    pointed_at = {table for row in rows.values() for table in row.values()}
    yield from (f"policy_rulings of no table {ports[table]}" for table in ports.keys() - pointed_at)
    for key, subject in subjects:
        for direction, ruleset in enumerate(subject["rulesets"]):
            place, row = f"policy_subjects {key['ifindex']} direction {direction}", rows.get(ruleset, {})
            yield from (f"{place} has a row of no class" for _ in row.keys() - members.keys() - {None, 0})
            for number, networks in {0: ["others"], **members}.items():
                verdicts = sorted(ports.get(row.get(number, row.get(None)), ()))
                yield from (f"{place} for {network}: {verdicts}" for network in networks)
