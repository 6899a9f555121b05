// Who calls whom, as a drawing and as a table.

import { html, svg } from "./dom.js";
import * as format from "./format.js";
import { layout } from "./layout.js";
import { badge, codes, empty, muted, notice, table } from "./parts.js";

const [WIDTH, HEIGHT, ROW, MIN_GAP, MAX_GAP, MARGIN] = [124, 44, 68, 76, 190, 14];
const MAX_DRAWN = 150;
const MAX_RETURNS = 5;
const MIN_SCALE = 0.7;
const MAX_LABEL = 15;
// As in the alert for failing calls.
const FAILING = 0.05;

export const isFailing = ({ errors, calls }) => errors > FAILING * calls;
export const edgeKey = (edge) => `${edge.from} ${edge.to}`;

/** `select(edge)` is called on a click, and `notes` go under the drawing. */
export function graph({ scope, sidecars, nodes, edges, loops, returns, missing }, { self, width, select, notes }) {
  const busiest = new Set(edges.toSorted((one, other) => other.recent.calls - one.recent.calls).slice(0, MAX_DRAWN));
  const drawn = edges.filter((edge) => busiest.has(edge));
  const ends = new Set(drawn.flatMap((edge) => [edge.from, edge.to]));
  const source =
    scope === "mesh" ? format.counted(sidecars, "sidecar") : "this sidecar only, as it cannot list the mesh";
  const left =
    edges.length > MAX_DRAWN ? ` The ${MAX_DRAWN} busiest of ${format.count(edges.length)} edges are drawn.` : "";
  const absent = missing.map(({ agent, address, cause }) => `${format.name(agent)} at ${address} (${cause})`);
  return [
    edges.length
      ? html(
          "div",
          { class: "scroll canvas" },
          drawing(
            nodes.filter((node) => ends.has(node.id)),
            drawn,
            { self, available: width, select },
          ),
        )
      : empty("No calls yet", "Agents appear here once they call each other."),
    notes,
    loops.map((loop) => note("loop", loop.map(format.name).join(", "))),
    returns.slice(0, MAX_RETURNS).map(({ agents, count }) => {
      const way = [...agents, agents[0]].map(format.name).join(" → ");
      return note("came back", way, muted(` · ${format.counted(count, "call")} to an agent that was waiting`));
    }),
    missing.length > 0 && notice("warn", "No answer from ", absent.join(", "), "."),
    html(
      "details",
      { "data-key": "edges" },
      html("summary", {}, "As a table", muted(` · The last minute, from ${source}.${left}`)),
      table([...EDGE, ["Error codes", (edge) => errorCodes(edge, select)]], edges, { key: edgeKey }),
    ),
  ];
}

const note = (word, ...text) => html("p", { class: "loop-note" }, badge(word, "loop"), " ", text);

const EDGE = [
  ["Caller", (edge) => format.name(edge.from), "name lead"],
  ["Recipient", (edge) => [format.name(edge.to), " ", edge.in_loop && badge("loop", "loop")], "name"],
  ["Calls", (edge) => format.rate(edge.recent.rate), "figure"],
  ["Errors", (edge) => format.share(edge.recent.errors, edge.recent.calls), "figure"],
  ["P95", (edge) => format.milliseconds(edge.recent.p95_ms), "figure"],
];

function errorCodes(edge, select) {
  return (
    edge.recent.errors > 0 && html("button", { class: "bare", onclick: () => select(edge) }, codes(edge.recent.codes))
  );
}

function drawing(nodes, edges, { self, available, select }) {
  const { columns, routes } = layout(
    nodes.map((node) => node.id),
    edges,
  );
  const spare = (available - 2 * MARGIN - columns.length * WIDTH) / Math.max(1, columns.length - 1);
  const gap = Math.min(MAX_GAP, Math.max(MIN_GAP, Math.floor(spare)));
  const width = 2 * MARGIN + columns.length * (WIDTH + gap) - gap;
  const height = Math.max(...columns.map((slots) => slots.length)) * ROW + 3 * MARGIN;
  for (const slot of columns.flat()) {
    Object.assign(slot, { x: MARGIN + slot.column * (WIDTH + gap), y: height / 2 + MARGIN / 2 + slot.row * ROW });
  }
  const slots = new Map(columns.flat().map((slot) => [slot.id, slot]));
  const arrows = ["plain", "loop", "failing"].map((id) => {
    const marker = {
      id,
      viewBox: "0 0 8 8",
      refX: 7,
      refY: 4,
      markerUnits: "userSpaceOnUse",
      markerWidth: 9,
      markerHeight: 9,
    };
    return svg("marker", { ...marker, class: id, orient: "auto-start-reverse" }, svg("path", { d: "M0 0 8 4 0 8z" }));
  });
  // A wide graph shrinks while it stays legible, and then scrolls.
  const scale = Math.max(MIN_SCALE, Math.min(1, available / width));
  const size = { viewBox: `0 0 ${width} ${height}`, width: Math.floor(width * scale), height: height * scale };
  const courses = routes.map((route) => ({ ...route, ...course(route, routes) }));
  return svg(
    "svg",
    { ...size, role: "img", "aria-label": "The graph of calls. The table below has the same figures." },
    svg("defs", {}, arrows),
    courses.map((course) => line(course, select)),
    courses.map((course) => label(course, select)),
    nodes.map((node) => box(node, slots.get(node.id), node.id === self)),
  );
}

/** An edge's path, and the place for its label. */
function course(route, routes) {
  const [first, second] = route.slots;
  if (!second) {
    const [x, y] = [first.x + WIDTH / 2, first.y - HEIGHT / 2];
    return { d: `M${x - 14} ${y}c-8 -26 36 -26 28 0`, x: x + 44, y: y - 12 };
  }
  // Edges that meet a node on one side are spread along it, in the order of their other ends.
  const sharing = (end) => routes.filter(({ slots }) => slots.length > 1 && slots.at(end) === route.slots.at(end));
  const port = (end, next) => {
    const shared = sharing(end).sort((one, other) => one.slots.at(next).row - other.slots.at(next).row);
    const step = Math.min(22, (HEIGHT - 14) / Math.max(1, shared.length - 1));
    return route.slots.at(end).y + (shared.indexOf(route) - (shared.length - 1) / 2) * step;
  };
  const ys = [port(0, 1), ...route.slots.slice(1, -1).map((slot) => slot.y), port(-1, -2)];
  const curves = route.slots.slice(1).map((slot, index) => {
    const start = route.slots[index].x + WIDTH;
    const middle = (start + slot.x) / 2;
    return `${index ? "L" : "M"}${start} ${ys[index]}C${middle} ${ys[index]} ${middle} ${ys[index + 1]} ${slot.x} ${ys[index + 1]}`;
  });
  // A long edge has a gap in the next column to itself.
  if (!second.id) return { d: curves.join(""), x: second.x + WIDTH / 2, y: ys[1] };
  // The edges of a fan are furthest apart near their other ends. Both shares are of a point on the curve.
  const lean = Math.abs(ys[1] - ys[0]) > HEIGHT / 2 ? Math.sign(sharing(0).length - sharing(-1).length) : 0;
  const x = first.x + WIDTH + (second.x - first.x - WIDTH) * (0.5 + 0.12 * lean);
  const position = { x, y: ys[0] + (ys[1] - ys[0]) * (0.5 + 0.23 * lean) };
  return { d: curves.join(""), ...position };
}

const toneOf = (edge) => (isFailing(edge.recent) ? "failing" : edge.in_loop ? "loop" : "plain");

function line({ edge, d, isBackward }, select) {
  const { rate, errors, calls, p95_ms } = edge.recent;
  const figures = `${format.rate(rate)}, errors ${format.share(errors, calls)}, P95 ${format.milliseconds(p95_ms)}`;
  const attributes = {
    d,
    class: ["edge", toneOf(edge), edge.in_loop && "dashed", calls === 0 && "idle"].filter(Boolean).join(" "),
    "stroke-width": Math.min(3.5, 1 + Math.log10(1 + rate)).toFixed(1),
    [isBackward ? "marker-start" : "marker-end"]: `url(#${toneOf(edge)})`,
  };
  const title = svg("title", {}, `${format.name(edge.from)} → ${format.name(edge.to)}: ${figures}`);
  // The second path is wide and unseen, for the pointer.
  return svg(
    "g",
    { class: "way", onclick: () => select(edge) },
    title,
    svg("path", attributes),
    svg("path", { d, class: "target" }),
  );
}

function label({ edge, x, y }, select) {
  const { rate, calls, errors } = edge.recent;
  const text = isFailing(edge.recent) ? `${Math.round((100 * errors) / calls)}% fail` : format.rate(rate);
  return calls > 0 && svg("text", { class: `label ${toneOf(edge)}`, x, y, dy: 4, onclick: () => select(edge) }, text);
}

function box({ id, instances, in_loop }, { x, y }, isSelf) {
  const isTopic = id.startsWith("topic://");
  const letters = [...id.replace(/^\w+:\/\//, "")];
  const name = letters.length > MAX_LABEL ? `${letters.slice(0, MAX_LABEL - 1).join("")}…` : letters.join("");
  const kind = isTopic
    ? "topic"
    : isSelf
      ? "this agent"
      : instances > 0
        ? format.counted(instances, "sidecar")
        : "not reporting";
  return svg(
    "g",
    {
      class: ["node", isSelf && "self", in_loop && "loop"].filter(Boolean).join(" "),
      transform: `translate(${x} ${y})`,
    },
    svg("title", {}, id),
    svg("rect", { y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: isTopic ? HEIGHT / 2 : 8 }),
    svg("text", { x: WIDTH / 2, y: -2, class: "title" }, name),
    svg("text", { x: WIDTH / 2, y: 13 }, kind),
  );
}
