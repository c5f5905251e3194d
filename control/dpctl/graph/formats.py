"""Prints the service map as a table, or as a drawing's source for Graphviz or Mermaid."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from control.dpctl.output import Record, Rows, duration_text, size_text
from dataplane.problems import printable

HEADER = (
    "SOURCE",
    "DESTINATION",
    "SERVICE",
    "PORT",
    "VERDICT",
    "CONNECTIONS",
    "UNANSWERED",
    "BYTES",
    "LAST SEEN",
)

_DNS_PORT = 53
_COLOURS = {"denied": "#c62828", "failing": "#e06c00", "audited": "#7b4fc9", "fine": "#607080"}

_Vertex = tuple[str, str]  # its namespace, which may be empty, and its name


def health_of(edge: Record) -> str:
    """`denied`, `failing`, `audited` or `fine`."""
    if edge.get("dropReason") in ("policy_denied", "source_range"):
        return "denied"
    # Many protocols over UDP expect no reply. One lost connection in a hundred is no outage either.
    expects_reply = edge["protocol"] != "UDP" or edge["port"] == _DNS_PORT
    failed = edge["refused"] + (edge["unanswered"] if expects_reply else 0)
    if edge["verdict"] != "forwarded" or failed * 100 > edge["connections"]:
        return "failing"
    return "audited" if "wouldBeDeniedBy" in edge else "fine"


def table_rows(edge: Record) -> Rows:
    destination = edge["destination"]
    yield (
        *map(end_text, (edge["source"], destination)),
        destination.get("service"),
        port_text(edge),
        _verdict(edge),
        edge["connections"],
        edge["unanswered"],
        size_text(edge["bytes"]),
        age_text(edge["lastSeen"]),
    )


def end_text(end: Record) -> str:
    return "/".join(filter(None, _vertex_of(end)))


def age_text(timestamp: str) -> str:
    age = datetime.now().astimezone() - datetime.fromisoformat(timestamp)
    return f"{duration_text(max(1, round(age.total_seconds())))} ago"


def dot_lines(edges: list[Record]) -> Iterator[str]:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", printable(text)).replace("&", "&amp;") + '"'

    ids, namespaces = _vertices(edges)
    yield from ("digraph services {", "  rankdir=LR;", "  node [shape=box, style=rounded];")
    for number, (namespace, vertices) in enumerate(namespaces.items()):
        yield f"  subgraph cluster_{number} {{ label={quoted(namespace)};" if namespace else "  {"
        yield from (f"    {ids[vertex]} [label={quoted(vertex[1])}];" for vertex in vertices)
        yield "  }"
    for edge in edges:
        source, destination = (ids[_vertex_of(edge[end])] for end in ("source", "destination"))
        colour, style = _COLOURS[health_of(edge)], "solid" if edge["verdict"] == "forwarded" else "dashed"
        looks = f'color="{colour}", fontcolor="{colour}", style={style}'
        yield f"  {source} -> {destination} [label={quoted(_label(edge))}, {looks}];"
    yield "}"


def mermaid_lines(edges: list[Record]) -> Iterator[str]:
    def quoted(text: str) -> str:
        return '"' + re.sub(r"[^\w /.,()-]", lambda found: f"#{ord(found[0])};", printable(text)) + '"'

    ids, namespaces = _vertices(edges)
    yield "flowchart LR"
    for number, (namespace, vertices) in enumerate(namespaces.items()):
        boxes = [f"{ids[vertex]}[{quoted(vertex[1])}]" for vertex in vertices]
        if namespace:
            boxes = [f"subgraph g{number}[{quoted(namespace)}]", *(f"  {box}" for box in boxes), "end"]
        yield from (f"  {line}" for line in boxes)
    for edge in edges:
        source, destination = (ids[_vertex_of(edge[end])] for end in ("source", "destination"))
        arrow = "-->" if edge["verdict"] == "forwarded" else "-.->"
        yield f"  {source} {arrow}|{quoted(_label(edge))}| {destination}"
    for number, health in enumerate(map(health_of, edges)):
        if health != "fine":
            yield f"  linkStyle {number} stroke:{_COLOURS[health]},color:{_COLOURS[health]}"


def _vertex_of(end: Record) -> _Vertex:
    if "workload" in end:
        return end["namespace"], end["workload"]
    if "node" in end:
        return "", f"Node/{end['node']}"
    if "other" in end:
        return "", "(other outside addresses)" if end["other"] == "outside" else "(unknown)"
    address = end.get("dns") or end.get("ip")
    return ("", address) if address else (end["namespace"], f"Service/{end['service']}")


def _vertices(edges: list[Record]) -> tuple[dict[_Vertex, str], dict[str, list[_Vertex]]]:
    """An id for each vertex, and the vertices by namespace."""
    vertices = sorted({_vertex_of(edge[end]) for edge in edges for end in ("source", "destination")})
    namespaces = defaultdict(list)
    for vertex in vertices:
        namespaces[vertex[0]].append(vertex)
    return {vertex: f"v{number}" for number, vertex in enumerate(vertices)}, namespaces


def port_text(edge: Record) -> str | None:
    return f"{edge['port']}/{edge['protocol']}" if edge["port"] else edge["protocol"]


def _verdict(edge: Record) -> str:
    if policy := edge.get("policy"):
        return f"denied:{policy.partition(' ')[2]}"  # without its kind
    if policies := edge.get("wouldBeDeniedBy"):
        return f"audit:{policies[0].rpartition(' ')[2]}"
    if reason := edge.get("dropReason"):
        return f"{edge['verdict']}:{reason}"
    return f"forwarded,{edge['refused']}-refused" if edge["refused"] else str(edge["verdict"])


def _label(edge: Record) -> str:
    parts = [port_text(edge), f"({edge['connections']})"]
    if (verdict := _verdict(edge)) != "forwarded":
        parts.append(verdict)
    elif health_of(edge) == "failing":
        parts.append(f"{edge['unanswered']} unanswered")
    return " ".join(filter(None, parts))
