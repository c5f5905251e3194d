// How the map looks. Cytoscape draws on a canvas, so the colours are read from the page's style.

import { GRID_CELL } from "./layout.js";

export const FONT = { family: "system-ui, sans-serif", vertex: 14, link: 12.5 };

export function mapStyle() {
  const page = getComputedStyle(document.documentElement);
  const colour = (name) => page.getPropertyValue(`--${name}`).trim();
  const coloured = (name) => ({ "line-color": colour(name), "target-arrow-color": colour(name), color: colour(name) });
  const rules = {
    node: {
      "font-family": FONT.family, "font-size": FONT.vertex, color: colour("text"), shape: "round-rectangle",
      "background-color": colour("panel"), "border-width": 1.5, "border-color": colour("fine"), "overlay-opacity": 0,
    },
    "node.vertex": {
      label: "data(label)", width: "data(width)", height: "data(height)",
      "text-valign": "center", "text-wrap": "wrap", "line-height": 1.25,
    },
    "node.group": {
      label: "data(label)", "font-weight": "bold", color: colour("quiet"), "text-valign": "top", "text-margin-y": -3,
      "text-margin-x": (group) => (group.data("labelWidth") - group.width()) / 2, // in the corner, where few links pass
      "background-color": colour("group"), "border-color": colour("line"), "border-width": 1, padding: 11,
    },
    "node.beyond": { "border-style": "dashed", "background-color": colour("page") },
    "node.folded": { "border-style": "double", "border-width": 4 },
    "node.vertex.denied": { "border-color": colour("denied") },
    "node.vertex.failing": { "border-color": colour("failing") },
    "node.vertex.grid": {
      label: "data(shortLabel)", width: GRID_CELL.width - 10, height: GRID_CELL.height - 7, "font-size": 13,
      "border-width": 1, "z-index-compare": "manual", "z-index": 2, "z-compound-depth": "top",
    },
    "node.grid.denied, node.grid.failing": { "border-width": 2.5, "font-weight": "bold" },
    edge: {
      ...coloured("fine"), color: colour("quiet"), width: "data(width)", "curve-style": "bezier",
      "target-arrow-shape": "triangle", "font-family": FONT.family, "font-size": FONT.link, "text-wrap": "wrap",
      "text-events": "yes", "text-background-color": colour("group"), "text-background-opacity": 1,
      "text-background-padding": 2, "text-background-shape": "round-rectangle", "overlay-opacity": 0,
      "z-index-compare": "manual", "z-index": 1,
    },
    "edge.bent": {
      "curve-style": "unbundled-bezier", "edge-distances": "node-position",
      "control-point-weights": "data(weights)", "control-point-distances": "data(distances)",
    },
    "edge:loop": { "control-point-step-size": 64, "loop-direction": "0deg", "loop-sweep": "-50deg" },
    "edge.layered, edge.near": { label: "data(label)" },
    "edge.ring.fine": { opacity: 0.3, width: 1 },
    "edge.grid.fine": { opacity: 0.1, width: 1, "curve-style": "straight", "target-arrow-shape": "none", events: "no" },
    "edge.audited": { ...coloured("audited"), width: 2.5, "z-index": 3 },
    "edge.failing": { ...coloured("failing"), width: 3, "line-style": "dotted", "font-weight": "bold", "z-index": 4 },
    "edge.denied": {
      ...coloured("denied"), width: 3, "line-style": "dashed", "target-arrow-shape": "tee", "font-weight": "bold",
      "z-index": 5,
    },
    "edge.grid.denied, edge.grid.failing": { "z-compound-depth": "top", width: 2 },
    "edge.near": { opacity: 1, "z-index": 9, "z-compound-depth": "top" },
    "edge.grid.fine.near, edge.ring.fine.near": { opacity: 1, width: 2, "target-arrow-shape": "triangle" },
    "edge.chosen": { "underlay-color": colour("accent"), "underlay-opacity": 0.22, "underlay-padding": 7 },
    "node.vertex.near": { "border-color": colour("accent"), "border-width": 2.5 },
  };
  return Object.entries(rules).map(([selector, style]) => ({ selector, style }));
}
