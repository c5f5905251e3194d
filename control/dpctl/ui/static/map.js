// The drawing of the map.

import cytoscape from "./vendor/cytoscape.js";
import { counted } from "./dom.js";
import { GRID_CELL, SMALLEST_LEGIBLE_ZOOM, layOut } from "./layout.js";
import { FONT, mapStyle } from "./map-style.js";
import { HEALTH_WORDS, portOf } from "./model.js";

const MARGIN = 46; // which keeps the hint and the legend clear
const LARGEST_FIT = 1.25;
const WIDEST_NAME = 190;
const PAN_KEYS = { ArrowLeft: [80, 0], ArrowRight: [-80, 0], ArrowUp: [0, 80], ArrowDown: [0, -80] };
const ZOOM_KEYS = { "+": 1.25, "=": 1.25, "-": 0.8 };

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, size) {
  ruler.font = `${size}px ${FONT.family}`;
  return Math.max(...text.split("\n").map((line) => ruler.measureText(line).width));
}

// Cuts out the middle, since a name's end tells it from its siblings.
function shortened(text, size, width) {
  let [kept, shown] = [Math.min(text.length, 60), text];
  while (widthOf(shown, size) > width && --kept > 2) shown = `${text.slice(0, Math.ceil(kept / 2))}…${text.slice(-Math.floor(kept / 2))}`;
  return shown;
}

function vertexLabel(vertex) {
  const within = vertex.health && vertex.health !== "fine" && `${HEALTH_WORDS[vertex.health]} within`;
  const below = within || (vertex.kind === "Namespace" ? counted(vertex.members, "workload") : !vertex.members && vertex.kind);
  const name = shortened(vertex.name, FONT.vertex, WIDEST_NAME);
  // Most workloads are Deployments, so only the others need their kind.
  return below && below !== "Deployment" ? `${name}\n(${below})` : name;
}

function linkLabel(link) {
  if (link.health === "fine" && [link.from, link.to].some((end) => end.kind === "Namespace")) return "";
  const ports = [...new Set(link.edges.filter((edge) => edge.health === link.health).map(portOf))];
  const text = (ports.length > 2 ? counted(ports.length, "port") : ports.join(", ")).replaceAll("/TCP", "");
  return link.health === "fine" ? text : `${text}\n${link.health === "audited" ? "audit" : link.health}`;
}

function sizeOf(item) {
  if (item.edges) return { width: widthOf(linkLabel(item), FONT.link) + 14, height: item.health === "fine" ? 16 : 30 };
  const label = vertexLabel(item);
  return { width: Math.max(widthOf(label, FONT.vertex) + 22, 64), height: label.includes("\n") ? 46 : 36 };
}

// Cytoscape takes a bend as its place along the straight line, and its distance from that.
function relativeTo(from, to, bends) {
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  const length = Math.hypot(dx, dy);
  return {
    weights: bends.map(({ x, y }) => ((x - from.x) * dx + (y - from.y) * dy) / length ** 2),
    distances: bends.map(({ x, y }) => ((y - from.y) * dx - (x - from.x) * dy) / length),
  };
}

function elementsOf({ vertices, links }, layout) {
  const troubles = new Map(links.filter((link) => link.health !== "fine").reverse().map((link) => [link.to.id, link.health]));
  const groups = [...new Set(vertices.map((vertex) => vertex.namespace))].filter(Boolean);
  const vertexElement = (vertex) => ({
    data: {
      id: vertex.id, vertex, label: vertexLabel(vertex), ...sizeOf(vertex),
      shortLabel: shortened(vertex.name, 13, GRID_CELL.width - 22),
      parent: vertex.namespace ? `in ${vertex.namespace}` : undefined,
    },
    position: layout.centres.get(vertex.id),
    classes: ["vertex", layout.kind, vertex.members ? "folded" : vertex.namespace ? "" : "beyond", troubles.get(vertex.id), vertex.health].join(" "),
  });
  const linkElement = (link) => {
    const [from, to] = [link.from, link.to].map((vertex) => layout.centres.get(vertex.id));
    const bends = layout.bends.get(link.id) ?? [];
    return {
      data: {
        id: link.id, source: link.from.id, target: link.to.id, label: linkLabel(link), ...relativeTo(from, to, bends),
        width: 1.2 + Math.min(Math.log10(link.connections + 1) / 3, 1.6),
      },
      classes: [layout.kind, link.health, bends.length ? "bent" : ""].join(" "),
    };
  };
  return [
    ...groups.map((name) => ({ data: { id: `in ${name}`, label: name, labelWidth: widthOf(name, FONT.vertex) }, classes: "group" })),
    ...vertices.map(vertexElement),
    ...links.map(linkElement),
  ];
}

export class ServiceMap {
  isDense = false; // working links are faint until they are pointed at
  #cy; #picture; #shape; #chosen; #hasMoved = false;

  // `onChoose` gets `{link}`, `{vertex}`, `{namespace}`, or nothing for a click beside them all.
  constructor(container, onChoose) {
    this.#cy = cytoscape({
      container, style: mapStyle(), minZoom: 0.15, maxZoom: 3,
      autoungrabify: true, autounselectify: true, boxSelectionEnabled: false, textureOnViewport: true,
    });
    this.#cy.on("tap", ({ target }) => {
      if (target === this.#cy) onChoose({});
      else if (target.isEdge()) onChoose({ link: target.id() });
      else onChoose(target.hasClass("group") ? { namespace: target.data("label") } : { vertex: target.data("vertex") });
    });
    this.#cy.on("mouseover", ".vertex, edge", ({ target }) => this.#point(target));
    this.#cy.on("mouseout", ".vertex, edge", () => this.#point(null));
    this.#cy.on("dragpan scrollzoom pinchzoom", () => { this.#hasMoved = true; });
    this.#cy.on("resize", () => this.#hasMoved || this.#fit());
    container.addEventListener("keydown", (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.altKey && this.press(event.key)) event.preventDefault();
    });
  }

  // It is drawn anew only if it has changed. A new `view` also brings all of it into sight.
  draw(picture, { isNewView }) {
    const shape = JSON.stringify([picture.vertices, picture.links.map((link) => [link.id, linkLabel(link)])]);
    this.#picture = picture;
    this.#hasMoved &&= !isNewView;
    if (shape !== this.#shape) {
      this.#shape = shape;
      const room = { width: this.#cy.width() - 2 * MARGIN, height: this.#cy.height() - 2 * MARGIN };
      const layout = layOut(picture.vertices, picture.links, sizeOf, room);
      this.isDense = layout.kind === "grid";
      this.#cy.batch(() => {
        this.#cy.elements().remove();
        this.#cy.add(elementsOf(picture, layout));
      });
    }
    if (!this.#hasMoved) this.#fit();
  }

  // Marks the drawn link that holds the edges of this one, which may be of the list.
  choose(link) {
    this.#chosen = link;
    this.#cy.$(".chosen").removeClass("chosen");
    this.#drawnFor(link).addClass("chosen");
    this.preview(null);
  }

  preview(link) {
    this.#highlight(this.#drawnFor(link ?? this.#chosen));
  }

  restyle() {
    this.#cy.style(mapStyle());
  }

  // Moves or zooms the map, and says whether the key does that.
  press(key) {
    const centre = { x: this.#cy.width() / 2, y: this.#cy.height() / 2 };
    if (key in PAN_KEYS) this.#cy.panBy({ x: PAN_KEYS[key][0], y: PAN_KEYS[key][1] });
    else if (key in ZOOM_KEYS) this.#cy.zoom({ level: this.#cy.zoom() * ZOOM_KEYS[key], renderedPosition: centre });
    else if (key === "0") this.#fit();
    else return false;
    this.#hasMoved = key !== "0";
    return true;
  }

  #drawnFor(link) {
    const drawn = link && this.#picture?.links.find((each) => each.edges.includes(link.edges[0]));
    return drawn ? this.#cy.getElementById(drawn.id) : this.#cy.collection();
  }

  #point(target) {
    Object.assign(this.#cy.container(), { title: target?.data("vertex")?.name ?? "" }).style.cursor = target ? "pointer" : "";
    if (target) this.#highlight(target.isEdge() ? target : target.connectedEdges());
    else this.preview(null);
  }

  #highlight(edges) {
    this.#cy.batch(() => {
      this.#cy.$(".near").removeClass("near");
      edges.union(edges.connectedNodes()).addClass("near");
    });
  }

  #fit() {
    this.#cy.fit(undefined, MARGIN);
    // A small window shows a legible part of the map, rather than all of it as specks.
    this.#cy.zoom(Math.min(Math.max(this.#cy.zoom(), SMALLEST_LEGIBLE_ZOOM), LARGEST_FIT)).center();
  }
}
