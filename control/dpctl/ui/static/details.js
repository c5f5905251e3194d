// The panel of a chosen link: its edges, and the trace and live flows of one of them.

import { ask, poll } from "./api.js";
import { button, clockText, counted, element, refill, sizeText, table } from "./dom.js";
import { badge, row, stepByArrows } from "./list.js";
import { portOf, titleOf } from "./model.js";

const FLOW_SECONDS = 3;
const MOST_EDGES = 40;
const MOST_BACKENDS = 8;

const quiet = (text) => element("p", { className: "quiet" }, text);
const problem = (text, kind = "") => element("p", { className: `problem ${kind}` }, text);
const unbroken = (...content) => element("td", { className: "unbroken" }, content);

function factsOf(edge) {
  const milliseconds = edge.handshakeSeconds && Number((edge.handshakeSeconds * 1000).toPrecision(2));
  return [
    edge.connections ? counted(edge.connections, "connection") : "open from before",
    edge.unanswered && `${edge.unanswered} unanswered`,
    edge.refused && `${edge.refused} refused`,
    edge.policy ? `denied by ${edge.policy}` : edge.dropReason?.replaceAll("_", " "),
    edge.wouldBeDeniedBy && `would be denied by ${edge.wouldBeDeniedBy.join(", ")}`,
    edge.bytes && sizeText(edge.bytes),
    milliseconds && `handshake ${milliseconds} ms`,
    edge.retransmits && counted(edge.retransmits, "retransmission"),
    `last at ${clockText(edge.lastSeen)}`,
  ].filter(Boolean).join(" · ");
}

function traceParts(trace) {
  // The path that fails tells more than the one that happened to be chosen.
  const failing = trace.backends.filter((backend) => backend.cause);
  const path = failing[0] ?? trace;
  const backends = [...failing, ...trace.backends.filter((backend) => !backend.cause)].slice(0, MOST_BACKENDS);
  return [
    path.cause && problem(path.cause, path.verdict),
    ...trace.warnings.map((warning) => problem(warning)),
    table(["Node", "What happens"], path.steps.map((step) => [step.node, step.text])),
    backends.length > 1 && table(
      ["Verdict", counted(trace.backends.length, "backend")],
      backends.map((each) => [element("span", { className: each.verdict }, each.verdict), each.pod ?? each.address]),
    ),
  ];
}

function flowParts({ flows, complaints }) {
  const name = (end) => end.pod ?? end.service ?? end.dns ?? end.node ?? end.ip;
  const cells = (flow) => [
    clockText(flow.start),
    `${name(flow.source)} → ${name(flow.backend ?? flow.destination)}`,
    unbroken(element("span", { className: flow.verdict === "forwarded" ? "" : flow.verdict }, flow.result.split(":")[0])),
  ];
  return [
    ...complaints.map((complaint) => problem(complaint)),
    flows.length ? table(["Start", "Connection", "Result"], flows.map(cells)) : quiet("None is among the nodes' recent records. New ones will appear here."),
  ];
}

export class Details {
  #panel; #onChange; #edge; #stopFlows = () => {}; #traces = 0;
  #heading = element("h2");
  #edges = element("ol");
  #verdict = element("span");
  #trace = element("div", { id: "trace" });
  #flows = element("div", { id: "flows" });

  // `onChange` gets the changes of the view that the user asks for.
  constructor(panel, onChange) {
    [this.#panel, this.#onChange] = [panel, onChange];
    this.backButton = button("← All edges", () => onChange({ link: "", edge: "" }));
    const traceTitle = element("h3", {}, "Trace", this.#verdict, button("Trace again", () => this.#loadTrace()));
    const flowsTitle = element("h3", {}, "Live flows");
    panel.append(element("p", {}, this.backButton), this.#heading, this.#edges, traceTitle, this.#trace, flowsTitle, this.#flows);
    stepByArrows(this.#edges);
  }

  show(link, edgeId) {
    this.#panel.hidden = !link;
    const edge = link && (link.edges.find((each) => each.id === edgeId) ?? link.edges[0]);
    if (link) {
      refill(this.#heading, [this.#endButton(link.from), " → ", this.#endButton(link.to)]);
      refill(this.#edges, link.edges.slice(0, MOST_EDGES).map((each) => this.#rowOf(link, each, each === edge)));
    }
    const isNew = edge?.id !== this.#edge?.id;
    this.#edge = edge;
    if (isNew) this.#follow();
  }

  #endButton(vertex) {
    if (vertex.members) return titleOf(vertex);
    const made = button(titleOf(vertex), () => this.#onChange({ focus: vertex.id, link: "", edge: "" }), "");
    return Object.assign(made, { name: vertex.id, title: "Show only its edges" });
  }

  #rowOf(link, edge, isChosen) {
    const ends = link.from.members || link.to.members ? `${titleOf(edge.from)} → ${titleOf(edge.to)}, ` : "";
    const via = edge.destination.service ? ` through Service ${edge.destination.service}` : "";
    const handlers = { onclick: () => this.#onChange({ edge: edge.id }), ariaPressed: String(isChosen) };
    return row(edge.id, `${ends}${portOf(edge)}${via}`, edge.health, factsOf(edge), handlers);
  }

  #parameters() {
    const { source, destination, verdict, protocol, port, nodes } = this.#edge;
    return { edge: JSON.stringify({ source, destination, verdict, protocol, port, nodes: nodes.slice(0, 50) }) };
  }

  #follow() {
    this.#stopFlows();
    if (!this.#edge) return;
    refill(this.#flows, [quiet("Asking the nodes…")]);
    const show = (parts) => refill(this.#flows, parts);
    this.#stopFlows = poll("flows", this.#parameters(), FLOW_SECONDS, (found) => show(flowParts(found)), (error) => show([problem(error.message)]));
    this.#loadTrace();
  }

  async #loadTrace() {
    const number = ++this.#traces;
    refill(this.#verdict, []);
    refill(this.#trace, [quiet("Asking the nodes on the path…")]);
    const trace = await ask("trace", this.#parameters()).catch((error) => error);
    if (number !== this.#traces) return;
    refill(this.#trace, trace instanceof Error ? [problem(trace.message)] : traceParts(trace));
    refill(this.#verdict, [trace.verdict && badge(trace.verdict, trace.verdict)]);
  }
}
