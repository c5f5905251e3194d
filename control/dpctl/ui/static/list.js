// The list of links beside the map. It is also the way to them by keyboard and screen reader.

import { counted, element, refill } from "./dom.js";
import { HEALTH_WORDS, portOf, titleOf } from "./model.js";

const MOST_ROWS = 150;

export function badge(kind, text) {
  return element("span", { className: `badge ${kind}` }, text);
}

export function row(name, title, health, note, handlers) {
  const parts = [element("span", {}, title), health !== "fine" && badge(health, HEALTH_WORDS[health])];
  const properties = { type: "button", className: "row", name, ...handlers };
  return element("li", {}, element("button", properties, parts, element("span", { className: "quiet" }, note)));
}

// Lets the arrow keys move among the rows of a list.
export function stepByArrows(list) {
  list.addEventListener("keydown", (event) => {
    const item = event.target.closest("li");
    const next = {
      ArrowDown: item?.nextElementSibling, ArrowUp: item?.previousElementSibling,
      Home: list.firstElementChild, End: list.lastElementChild,
    }[event.key];
    if (next) {
      event.preventDefault();
      next.querySelector("button").focus();
    }
  });
}

export function showList({ listed, workloads }, onChoose, onPreview) {
  const troubles = ["denied", "failing"].map((health) => [listed.filter((link) => link.health === health).length, health]);
  const parts = troubles.filter(([count]) => count).map(([count, health]) => `${count} ${health}`);
  document.getElementById("summary").textContent = [counted(workloads, "workload"), counted(listed.length, "edge"), ...parts].join(" · ");
  const rowOf = (link) => {
    const ports = [...new Set(link.edges.map(portOf))];
    const note = `${ports.slice(0, 3).join(", ")}${ports.length > 3 ? ", …" : ""} · ${counted(link.connections, "connection")}`;
    const [show, hide] = [() => onPreview(link), () => onPreview(null)];
    const handlers = { onclick: () => onChoose(link), onfocus: show, onmouseenter: show, onblur: hide, onmouseleave: hide };
    return row(link.id, `${titleOf(link.from)} → ${titleOf(link.to)}`, link.health, note, handlers);
  };
  refill(document.getElementById("links"), listed.slice(0, MOST_ROWS).map(rowOf));
  const unlisted = listed.length - MOST_ROWS;
  document.getElementById("unlisted").textContent = unlisted > 0 ? `${unlisted} more. Search, or choose a namespace, to see them.` : "";
}
