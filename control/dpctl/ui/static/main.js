// The page: it keeps asking for the edges, and shows them as the view says.

import { poll } from "./api.js";
import { Details } from "./details.js";
import { button, clockText, counted, element, findButton, refill } from "./dom.js";
import { showList, stepByArrows } from "./list.js";
import { ServiceMap } from "./map.js";
import { namespacesOf, pictureOf, prepare } from "./model.js";
import { changeView, currentView } from "./view.js";

const REFRESH_SECONDS = 5;
const UNCHOSEN = { link: "", edge: "" };
const UNFILTERED = { ...UNCHOSEN, namespace: "", search: "", problems: "", focus: "" };

const part = (id) => document.getElementById(id);
const controls = part("controls").elements;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

let graph = null; // the last answer
let failure = null; // why the last request failed
let before = {}; // the view as it was last shown
let stopAsking = () => {};

applyTheme();
const details = new Details(part("details"), changeView);
const map = new ServiceMap(part("map"), ({ link, vertex, namespace }) => {
  if (namespace || vertex?.kind === "Namespace") changeView({ ...UNCHOSEN, focus: "", namespace: namespace ?? vertex.name });
  else if (vertex && !vertex.members) changeView({ ...UNCHOSEN, focus: vertex.id });
  else if (link || before.link) changeView({ ...UNCHOSEN, link: link ?? "" });
});

function applyTheme() {
  document.documentElement.dataset.theme = currentView().theme || (prefersDark.matches ? "dark" : "light");
}

function startAsking() {
  stopAsking();
  [graph, failure] = [null, null];
  const take = (answer, error) => {
    [graph, failure] = [answer ? { ...answer, edges: prepare(answer.edges), time: Date.now() } : graph, error];
    show();
  };
  stopAsking = poll("graph", { since: currentView().since }, REFRESH_SECONDS, take, (error) => take(null, error));
}

function show() {
  const view = currentView();
  const differs = (...names) => names.some((name) => view[name] !== before[name]);
  if (differs("since", "token")) startAsking();
  if (differs("theme")) restyle();
  const picture = pictureOf(graph?.edges ?? [], view);
  const link = [...picture.listed, ...picture.links].find((each) => each.id === view.link);
  showControls(view);
  map.draw(picture, { isNewView: differs("namespace", "search", "problems", "system", "focus", "since") });
  showState(view, picture);
  map.choose(link);
  showList(picture, ({ id }) => changeView({ link: id, edge: "" }), (previewed) => map.preview(previewed));
  const focusWasInPanel = document.activeElement.closest("aside");
  part("list").hidden = Boolean(link) || !graph;
  details.show(link, view.edge);
  if (differs("link") && focusWasInPanel) (link ? details.backButton : (findButton(part("links"), before.link) ?? part("map"))).focus();
  before = view;
}

function restyle() {
  applyTheme();
  map.restyle();
}

function showControls(view) {
  const names = [...new Set([...namespacesOf(graph?.edges ?? []), view.namespace])].filter(Boolean);
  const [all, ...listed] = controls.namespace.options;
  // Replacing the options would close the menu while it is open.
  if (names.join() !== listed.map((option) => option.value).join()) {
    controls.namespace.replaceChildren(all, ...names.map((name) => new Option(name, name)));
  }
  for (const control of controls) {
    if (control.type === "checkbox") control.checked = Boolean(view[control.name]);
    else if (control.value !== view[control.name]) control.value = view[control.name];
  }
}

function showState(view, picture) {
  const message = messageFor(view, picture);
  part("message").hidden = !message;
  refill(part("message"), message ?? []);
  const warnings = graph ? [failure && `The map is out of date. ${failure.message}`, ...graph.complaints] : [];
  const banner = warnings.filter(Boolean).map((text) => text[0].toUpperCase() + text.slice(1)).join("\n");
  if (part("banner").textContent !== banner) Object.assign(part("banner"), { textContent: banner, hidden: !banner });
  const answered = graph && `${graph.nodes - graph.missingNodes.length} of ${counted(graph.nodes, "node")}`;
  part("freshness").textContent = graph ? `From ${answered}, at ${clockText(graph.time)}` : "";
  const showAll = Object.assign(button("Show all", () => changeView({ ...UNCHOSEN, focus: "" })), { name: "all" });
  const hints = [
    map.isDense && "Point at a workload to see its edges, and click it to see only those.",
    picture.vertices.some((vertex) => vertex.kind === "Namespace") && "Click a namespace to open it.",
  ];
  refill(part("hint"), view.focus ? [`Only the edges of ${view.focus.replace(/^\//, "")}`, showAll] : [hints.filter(Boolean).join(" ")]);
}

// What stands in place of the map, if anything.
function messageFor(view, picture) {
  const saying = (title, text, action) => [element("h2", {}, title), element("p", {}, text), action];
  const action = (label, run) => Object.assign(button(label, run), { name: label });
  const retry = () => { startAsking(); show(); };
  if (!graph && failure) return saying("The map cannot be shown", failure.message, action("Try again", retry));
  if (!graph) return [element("span", { className: "spinner" }), element("h2", {}, "Asking the nodes")];
  if (!graph.edges.length) {
    const longer = view.since !== "86400" && action("Show the last 24 hours", () => changeView({ since: "86400" }));
    return saying("No traffic yet", `The nodes have seen no connection since ${new Date(graph.since).toLocaleString()}. New ones appear by themselves.`, longer);
  }
  if (picture.links.length) return null;
  const showAll = action("Show everything", () => changeView({ ...UNFILTERED, system: "on" }));
  return view.problems
    ? saying("No problems", "No connection in this view is denied or failing.", showAll)
    : saying("Nothing matches", `The filters hide all ${counted(graph.edges.length, "edge")}.`, showAll);
}

part("controls").addEventListener("submit", (event) => event.preventDefault());
part("controls").addEventListener("input", ({ target }) => {
  const value = target.type === "checkbox" ? (target.checked ? "on" : "") : target.value;
  changeView({ [target.name]: value, ...(target.name === "namespace" && { focus: "" }) }, { isStep: target.name !== "search" });
});
part("zoom").addEventListener("click", ({ target }) => map.press(target.dataset.key));
stepByArrows(part("links"));
addEventListener("keydown", (event) => {
  if (event.target === controls.search) return;
  if (event.key === "/") {
    event.preventDefault();
    controls.search.focus();
  } else if (event.key === "Escape" && (before.link || before.focus)) {
    changeView(before.link ? UNCHOSEN : { focus: "" });
  }
});
addEventListener("hashchange", show);
prefersDark.addEventListener("change", restyle);
show();
