// What the user has chosen to see. It lives in the URL's fragment, so a link or a reload keeps it.

const DEFAULTS = {
  token: "", namespace: "", since: "900", search: "", problems: "", system: "", theme: "",
  focus: "", // the id of a vertex, whose neighbours alone are shown
  link: "", // the id of the chosen link
  edge: "", // and that of one of its edges
};

export function currentView() {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

// A step is a change that the browser's Back button takes back.
export function changeView(changes, { isStep = true } = {}) {
  const chosen = Object.entries({ ...currentView(), ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  history[isStep ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(chosen)}`);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
