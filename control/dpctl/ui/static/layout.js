// Where the vertices go. Each layout gives their centres by id, and the layered one also the bends of links.

import dagre from "./vendor/dagre.js";

const MOST_LAYERED_LINKS = 90; // beyond which dagre is slow, and its drawing a tangle
const FEW_VERTICES = 6; // which are layered even in a small window
const MOST_ON_A_RING = 40;
const RING_STEP = 56; // from one box to the next below it
export const SMALLEST_LEGIBLE_ZOOM = 0.6;
export const GRID_CELL = { width: 122, height: 27 };
const GRID_GAP = 34; // between namespaces, with room for a title

// `sizeOf` measures a vertex or a link's label, and `room` is the size of the map.
export function layOut(vertices, links, sizeOf, room) {
  const between = links.filter((link) => link.from !== link.to);
  if (between.length <= MOST_LAYERED_LINKS && vertices.length <= MOST_LAYERED_LINKS) {
    for (const direction of ["LR", "TB"]) {
      const layout = layered(vertices, between, sizeOf, direction);
      const zoom = Math.min(room.width / layout.width, room.height / layout.height);
      if (zoom >= SMALLEST_LEGIBLE_ZOOM || vertices.length <= FEW_VERTICES) return layout;
    }
  }
  const hasGroups = vertices.some((vertex) => vertex.namespace);
  return hasGroups || vertices.length > MOST_ON_A_RING ? grid(vertices, room) : ring(vertices, room);
}

// In the direction of the calls: from left to right, or from top to bottom.
function layered(vertices, links, sizeOf, rankdir) {
  const graph = new dagre.graphlib.Graph({ compound: true });
  graph.setGraph({ rankdir, nodesep: 30, ranksep: 22, edgesep: 14 });
  for (const vertex of vertices) {
    graph.setNode(vertex.id, { ...sizeOf(vertex) });
    if (vertex.namespace) graph.setNode(`in ${vertex.namespace}`, {}).setParent(vertex.id, `in ${vertex.namespace}`);
  }
  for (const link of links) graph.setEdge(link.from.id, link.to.id, { ...sizeOf(link), labelpos: "c" });
  dagre.layout(graph);
  const centres = new Map(vertices.map(({ id }) => [id, { x: graph.node(id).x, y: graph.node(id).y }]));
  const bends = new Map(links.map((link) => [link.id, graph.edge(link.from.id, link.to.id).points.slice(1, -1)]));
  return { kind: "layered", centres, bends, width: graph.graph().width, height: graph.graph().height };
}

function ring(vertices, room) {
  const half = Math.ceil(vertices.length / 2);
  const down = Math.max(room.height / 2 - 20, (half * RING_STEP) / 2);
  const across = Math.max((down * room.width) / room.height - 70, 380);
  // Two arcs with even steps in height, since boxes are wider than they are tall.
  const place = (index) => {
    const height = (2 * (index % half) + 1) / half - 1;
    return { x: (index < half ? -1 : 1) * across * Math.sqrt(1 - 0.9 * height * height), y: down * height };
  };
  return { kind: "ring", centres: new Map(vertices.map((vertex, index) => [vertex.id, place(index)])), bends: new Map() };
}

// Each namespace is a block of rows in alphabetical order, and the blocks fill shelves.
function grid(vertices, room) {
  const groups = [...Map.groupBy(vertices, (vertex) => vertex.namespace).values()].sort((a, b) => b.length - a.length);
  const area = (vertices.length + 6 * groups.length) * GRID_CELL.width * GRID_CELL.height;
  const mostColumns = Math.max(Math.round(Math.sqrt((area * room.width) / room.height) / GRID_CELL.width), 1);
  const centres = new Map();
  let [left, top, shelfHeight] = [0, 0, 0];
  for (const members of groups) {
    const isLarge = members.length > vertices.length / 2;
    const columns = isLarge ? mostColumns : Math.min(Math.ceil(Math.sqrt(members.length / 4)), mostColumns);
    const rows = Math.ceil(members.length / columns);
    if (left && left + columns * GRID_CELL.width > (mostColumns + 1) * GRID_CELL.width) {
      [left, top, shelfHeight] = [0, top + shelfHeight + GRID_GAP + GRID_CELL.height, 0];
    }
    members.forEach((vertex, index) => {
      const [column, row] = [Math.floor(index / rows), index % rows];
      centres.set(vertex.id, { x: left + column * GRID_CELL.width, y: top + row * GRID_CELL.height });
    });
    left += columns * GRID_CELL.width + GRID_GAP;
    shelfHeight = Math.max(shelfHeight, rows * GRID_CELL.height);
  }
  return { kind: "grid", centres, bends: new Map() };
}
