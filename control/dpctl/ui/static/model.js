// From the server's edges to what is drawn. A vertex is a box, and a link is all edges between two of them.

import { counted } from "./dom.js";

const WORST_FIRST = ["denied", "failing", "audited", "fine"];
const MOST_VERTICES = 45; // beyond which namespaces are folded
const MOST_NODES_OR_ADDRESSES = 6; // beyond which those are drawn as one
const ALPHABET = new Intl.Collator("en", { numeric: true });

export const HEALTH_WORDS = { denied: "denied", failing: "failing", audited: "denied if enforced", fine: "working" };

export function vertexOf(end, role) {
  const vertex = (namespace, kind, name) => ({ id: `${namespace}/${kind}/${name}`, namespace, kind, name });
  if (end.workload) return vertex(end.namespace, ...end.workload.split("/", 2));
  if (end.node) return vertex("", "Node", end.node);
  if (end.other === "unknown") return vertex("", "Other", "unknown");
  if (end.other || end.dns || end.ip) return vertex("", `Outside ${role}`, end.dns ?? end.ip ?? "other addresses");
  return vertex(end.namespace, "Service", end.service);
}

export function titleOf(vertex) {
  return vertex.namespace ? `${vertex.namespace}/${vertex.name}` : vertex.name;
}

export function portOf(edge) {
  return edge.port ? `${edge.port}/${edge.protocol}` : (edge.protocol ?? "any port");
}

// Gives each edge its vertices, an id and the text that a search looks in.
export function prepare(edges) {
  return edges.map((edge) => {
    const [from, to] = [vertexOf(edge.source, "client"), vertexOf(edge.destination, "server")];
    const facts = [edge.destination.service, portOf(edge), edge.verdict, edge.dropReason, edge.policy];
    const id = [from.id, to.id, ...facts].join(" ").trim();
    return { ...edge, from, to, id, text: `${id} ${titleOf(from)} ${titleOf(to)} ${edge.health}`.toLowerCase() };
  });
}

export function namespacesOf(edges) {
  return [...new Set(edges.flatMap((edge) => [edge.from.namespace, edge.to.namespace]))].filter(Boolean).sort(ALPHABET.compare);
}

function isSystemTraffic(edge) {
  const isDns = edge.port === 53 && edge.to.namespace === "kube-system";
  return edge.health === "fine" && (isDns || (edge.from.kind === "Node" && !edge.destination.service));
}

function matches(edge, view, words) {
  const ends = [edge.from, edge.to];
  return (
    (view.system || !isSystemTraffic(edge)) &&
    (!view.problems || edge.health !== "fine") &&
    (!view.namespace || ends.some((end) => end.namespace === view.namespace)) &&
    (!view.focus || ends.some((end) => end.id === view.focus)) &&
    words.every((word) => edge.text.includes(word))
  );
}

// Says which vertex is drawn for each. In a large map, a namespace stands for its workloads.
function folding(vertices, view) {
  const drawn = new Map(vertices.map((vertex) => [vertex.id, vertex]));
  const fold = (members, id, kind, name) => {
    const folded = { id, namespace: "", kind, name, members: members.length };
    for (const member of members) if (member.id !== view.focus) drawn.set(member.id, folded);
  };
  for (const [kind, members] of Map.groupBy(vertices.filter((each) => !each.namespace), (each) => each.kind)) {
    if (members.length > MOST_NODES_OR_ADDRESSES) fold(members, kind, kind, counted(members.length, kind.toLowerCase()));
  }
  const namespaces = Map.groupBy(vertices.filter((each) => each.namespace), (each) => each.namespace);
  if (new Set(drawn.values()).size > MOST_VERTICES && namespaces.size > 1) {
    // One that holds most of the map would fold into a picture that says nothing.
    const isKept = (name, members) => (view.namespace ? name === view.namespace : members.length > 0.8 * drawn.size);
    for (const [name, members] of namespaces) if (!isKept(name, members)) fold(members, `/Namespace/${name}`, "Namespace", name);
  }
  return drawn;
}

function worstOf(edges) {
  return WORST_FIRST.find((health) => edges.some((edge) => edge.health === health));
}

function byUrgency(one, other) {
  return WORST_FIRST.indexOf(one.health) - WORST_FIRST.indexOf(other.health) || ALPHABET.compare(one.id, other.id);
}

function linksOf(edges, vertexFor) {
  const groups = Map.groupBy(edges, (edge) => `${vertexFor(edge.from).id}>${vertexFor(edge.to).id}`);
  return [...groups].map(([id, members]) => ({
    id,
    from: vertexFor(members[0].from),
    to: vertexFor(members[0].to),
    edges: members.sort(byUrgency),
    health: worstOf(members),
    connections: members.reduce((sum, edge) => sum + edge.connections, 0),
  })).sort(byUrgency);
}

// `links` are those of the map. `listed` are those of the list, in which no namespace is folded.
export function pictureOf(allEdges, view) {
  const words = view.search.toLowerCase().split(/\s+/).filter(Boolean);
  const edges = allEdges.filter((edge) => matches(edge, view, words));
  const ends = [...new Map(edges.flatMap((edge) => [edge.from, edge.to]).map((end) => [end.id, end])).values()];
  const drawn = folding(ends, view);
  const links = linksOf(edges, (end) => drawn.get(end.id));
  const listed = linksOf(edges, (end) => (drawn.get(end.id).kind === "Namespace" ? end : drawn.get(end.id)));
  const vertices = [...new Set(drawn.values())].sort((one, other) => ALPHABET.compare(one.id, other.id));
  // A link within a folded namespace is not drawn, so its box tells of a fault.
  const isWithin = (link) => link.from === link.to && link.from.members;
  for (const { from, health } of links.filter(isWithin)) from.health = health;
  return { vertices, links: links.filter((link) => !isWithin(link)), listed, workloads: ends.filter((end) => end.namespace).length };
}
