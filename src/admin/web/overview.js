// The first view: who calls whom, and what is failing.

import { html, show } from "./dom.js";
import { failureTables } from "./failures.js";
import * as format from "./format.js";
import { isFailing } from "./graph.js";
import { poll } from "./live.js";
import { mesh } from "./mesh.js";
import { badge, card, codes, direction, empty, link, muted, table } from "./parts.js";
import { plot } from "./plot.js";
import { keyOf, points } from "./series.js";
import { failedRuns } from "./workflows.js";

const MAX_PEERS = 200;
const MAX_RUNS = 5;

export function overview({ root, signal }) {
  const [tiles, graph, plots, peers, failures] = ["tiles", "graph", "plots", "", ""].map((kind) =>
    html("div", { class: kind }),
  );
  const choice = html("select", { "aria-label": "Calls to plot", onchange: () => showPlots() });
  const keys = [
    ["plain", "Calls"],
    ["failing", "Failing"],
    ["loop", "In a loop"],
  ];
  root.append(
    tiles,
    html(
      "div",
      { class: "pair" },
      card(
        "Mesh",
        keys.map(([kind, text]) => html("span", { class: `key ${kind}` }, text)),
        graph,
      ),
      card("Traffic", choice, plots),
    ),
    card("Peers", muted("The last minute"), peers),
    card("Latest failures", link("failures", {}, "All failures"), failures),
  );

  let [status, runs] = [null, []];
  const showMesh = mesh(graph, () => status?.agent.replace(/\/[^/]*$/, ""), signal);
  const showFailures = () => status && show(failures, failureTables(status.failures, runs));
  function showPlots() {
    const common = { points: points(choice.value), width: plots.clientWidth, totalHeight: plots.clientHeight / 2 };
    show(
      plots,
      plot({
        ...common,
        title: "Rate",
        unit: format.rate,
        lines: [
          ["calls", "Calls"],
          ["errors", "Errors"],
        ],
      }),
      plot({
        ...common,
        title: "Latency",
        unit: format.milliseconds,
        lines: [
          ["p50", "P50"],
          ["p95", "P95"],
          ["p99", "P99"],
        ],
      }),
    );
  }
  const sizes = new ResizeObserver(showPlots);
  sizes.observe(plots);
  signal.addEventListener("abort", () => sizes.disconnect());
  async function refreshRuns() {
    runs = await failedRuns(MAX_RUNS).catch(() => runs);
    showFailures();
  }
  poll(refreshRuns, () => 2, signal);

  return (latest) => {
    const isFirst = !status;
    status = latest;
    const shown = status.peers.slice(0, MAX_PEERS);
    const option = (value, ...text) => html("option", { value, "data-key": value }, text);
    const each = shown.map((peer) =>
      option(keyOf(peer), peer.side === "outbound" ? "To " : "From ", format.name(peer.peer)),
    );
    show(choice, option("outbound", "All calls made"), option("inbound", "All calls served"), each);
    if (isFirst) choice.value = shown[0]?.side ?? "outbound";
    show(tiles, headline(status));
    show(
      peers,
      shown.length
        ? table(PEER, shown, { key: keyOf })
        : empty("No peers yet", "This agent has neither made nor served a call."),
      status.peers.length > MAX_PEERS && html("p", { class: "muted" }, `These are the first ${MAX_PEERS} peers.`),
    );
    showFailures();
    showMesh();
    showPlots();
  };
}

function headline({ peers, open_calls, queued, inbox_backlog, certificate }) {
  const sum = (value, side) =>
    peers.reduce((sum, peer) => sum + (!side || peer.side === side ? (value(peer) ?? 0) : 0), 0);
  const tile = (title, value, note, isBad) =>
    html("div", { class: `tile ${isBad ? "bad" : ""}` }, html("h2", {}, title), html("b", {}, value), muted(note));
  const traffic = (title, side) => {
    const [rate, calls, errors] = ["rate", "calls", "errors"].map((member) => sum((peer) => peer.recent[member], side));
    const note = calls ? `${format.share(errors, calls)} errors` : "none in the last minute";
    return tile(title, format.rate(rate), errors ? link("failures", {}, note) : note);
  };
  const dead = sum((peer) => peer.dead_letters);
  return [
    traffic("Calls made", "outbound"),
    traffic("Calls served", "inbound"),
    tile("Open calls", format.count(open_calls), `${format.count(queued)} queued`),
    tile("Outbox", format.count(sum((peer) => peer.backlog)), [
      link("waiting", {}, "show"),
      ` · ${format.count(inbox_backlog ?? 0)} in the inbox`,
    ]),
    tile("Dead letters", format.count(dead), dead ? link("dead-letters", {}, "show and replay") : "none", dead > 0),
    tile(
      "Certificate",
      format.span(Math.max(0, certificate.expires_in_s)),
      `until ${format.date(certificate.expires).slice(0, -3)}`,
    ),
  ];
}

const PEER = [
  ["Peer", (peer) => [direction(peer.side), link("tap", { peer: peer.peer }, format.name(peer.peer))], "name lead"],
  ["Instances", instances],
  ["Calls", (peer) => format.rate(peer.recent.rate), "figure"],
  ["Errors", errors, "figure"],
  ...["p50", "p95", "p99"].map((rank) => [
    rank.toUpperCase(),
    (peer) => format.milliseconds(peer.recent[`${rank}_ms`]),
    "figure",
  ]),
  [
    "Backlog",
    (peer) => (peer.backlog ? link("waiting", { peer: peer.peer }, format.count(peer.backlog)) : muted(format.NONE)),
    "figure",
  ],
  ["Error codes", ({ peer, recent }) => codes(recent.codes, { peer })],
];

function errors({ peer, recent }) {
  const share = html("span", { class: isFailing(recent) && "failing" }, format.share(recent.errors, recent.calls));
  return recent.errors ? link("failures", { peer }, share) : share;
}

function instances({ peer, instances = [] }) {
  const groups = Map.groupBy(instances, ({ state, breaker }) => (breaker === "closed" ? state : "breaker open"));
  return [...groups].map(([state, members]) => {
    const tone = { up: "good", unknown: "" }[state] ?? "bad";
    const mark = badge(`${members.length} ${state}`, tone);
    const title = members.map(({ agent, address }) => `${agent} at ${address}`).join("\n");
    return html("span", { title }, tone === "bad" ? link("probe", { peer }, mark) : mark, " ");
  });
}
