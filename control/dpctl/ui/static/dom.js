// Building elements and words. Text only ever becomes text nodes, so no name from the cluster can be markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

export function button(label, onclick, className = "plain") {
  return element("button", { type: "button", className, onclick }, label);
}

export function table(header, rows) {
  const cell = (content) => (content?.tagName === "TD" ? content : element("td", {}, content));
  const head = element("tr", {}, header.map((title) => element("th", { scope: "col" }, title)));
  return element("table", {}, head, rows.map((cells) => element("tr", {}, cells.map(cell))));
}

// Replaces an element's children. If one had the focus, its successor with the same name gets it.
export function refill(parent, children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.name;
  parent.replaceChildren(...children.flat().filter(Boolean));
  if (focused) findButton(parent, focused)?.focus({ preventScroll: true });
}

export function findButton(parent, name) {
  return [...parent.querySelectorAll("button")].find((each) => each.name === name);
}

export function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 5);
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}B`;
}

export function clockText(time) {
  return new Date(time).toLocaleTimeString("en-GB");
}
