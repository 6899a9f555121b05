// The graph of the mesh, and under it what fails on an edge and where its causes are.

import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { edgeKey, graph, isFailing } from "./graph.js";
import { live } from "./live.js";
import { address, codes, link, muted } from "./parts.js";
import { pageLinks, replicasOf } from "./replicas.js";

const MAX_NOTES = 5;

/** Fills `parent`. `self()` gives this agent, once it is known. Gives a function that draws anew. */
export function mesh(parent, self, signal) {
  const replicas = new Map();
  let selected;

  /** The worst edges, and the one that was clicked. */
  function noted(edges) {
    const failing = edges.filter((edge) => isFailing(edge.recent));
    const worst = new Set(failing.sort((one, other) => other.recent.errors - one.recent.errors).slice(0, MAX_NOTES));
    return edges.filter((edge) => worst.has(edge) || edgeKey(edge) === selected);
  }

  async function findPages(edges) {
    const agents = new Set(edges.map((edge) => ends(edge).counter));
    for (const agent of replicas.keys()) if (!agents.has(agent)) replicas.delete(agent);
    for (const agent of agents) replicas.set(agent, await replicasOf(agent).catch(() => replicas.get(agent) ?? []));
  }

  async function load() {
    const data = await request("graph");
    await findPages(noted(data.edges));
    return data;
  }

  function note(edge) {
    const { counter, peer } = ends(edge);
    const { errors, calls } = edge.recent;
    const sidecars = replicas.get(counter);
    const isOnlyHere = counter === self() && !(sidecars?.length > 1);
    const causes = isOnlyHere
      ? link("failures", { peer }, "Causes")
      : sidecars && pageLinks(counter, sidecars, address("failures", { peer }));
    return html(
      "p",
      { class: `edge-note ${edgeKey(edge) === selected ? "selected" : ""}`, "data-key": edgeKey(edge), tabindex: -1 },
      html("b", {}, `${format.name(edge.from)} → ${format.name(edge.to)} `),
      muted(`${format.count(errors)} of ${format.counted(calls, "call")} failed `),
      codes(edge.recent.codes, isOnlyHere && { peer }),
      causes,
      // A call that this agent served has its cause here too.
      edge.to === self() && counter !== self() && [" · ", link("failures", { peer: edge.from }, "Causes here")],
    );
  }

  function draw(data) {
    async function select(edge) {
      selected = edgeKey(edge);
      view.redraw();
      parent.querySelector(".selected").focus();
      await findPages(noted(data.edges));
      view.redraw();
    }
    return graph(data, { self: self(), width: parent.clientWidth, select, notes: noted(data.edges).map(note) });
  }

  // Each request asks every sidecar of the mesh.
  const view = live(parent, { load, draw, seconds: 5, signal });
  addEventListener("resize", view.redraw, { signal });
  return view.redraw;
}

/** The agent whose sidecars counted an edge's calls, and so know their causes, and its peer. */
function ends({ from, to, counted_by }) {
  return counted_by === "recipient" ? { counter: to, peer: from } : { counter: from, peer: to };
}
