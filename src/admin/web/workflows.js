// The list of workflow runs.

import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, card, code, empty, link, pages, table } from "./parts.js";
import { oneRun, reason } from "./run.js";

const PAGE = 100;
// A run is compensated because a step failed, or because it was cancelled.
const FAILURES = "failed,compensated";
const STATES = [
  ["running", "running"],
  ["completed", "completed"],
  [FAILURES, "all failures"],
  ["compensated", "compensated"],
  ["failed", "failed"],
];

export const workflows = (view) => (view.parameters.has("id") ? oneRun(view) : allRuns(view));

/** The latest runs that went wrong. A sidecar without a store has none. */
export const failedRuns = (limit) =>
  request(`workflows/runs?${new URLSearchParams({ state: FAILURES, limit })}`).catch((error) =>
    error.code ? [] : Promise.reject(error),
  );

function allRuns({ root, parameters, signal }) {
  const chosen = Object.fromEntries([...parameters].filter(([name]) => ["workflow", "state", "before"].includes(name)));
  const content = html("div", {});
  root.append(card("Workflow runs", null, content));

  // A link to the first page of runs, with one filter changed.
  function filter(name, value, ...text) {
    const wanted = Object.entries({ ...chosen, before: null, [name]: value }).filter(([, value]) => value);
    const option = link("workflows", wanted, text);
    option.setAttribute("aria-current", String((chosen[name] ?? null) === value));
    return option;
  }

  function draw([defined, runs]) {
    if (defined.length === 0)
      return empty("No workflows", "Define them under ", code("workflows"), " in this sidecar's config.");
    const names = defined.map(({ name, running, failed }) =>
      filter(
        "workflow",
        name,
        name,
        running > 0 && [" ", badge(`${running} running`, "busy")],
        failed > 0 && [" ", badge(`${failed} failed`, "bad")],
      ),
    );
    const states = STATES.map(([state, text]) => filter("state", state, text));
    return [
      html("div", { class: "choices" }, filter("workflow", null, "All workflows"), names),
      html("div", { class: "choices" }, filter("state", null, "Any state"), states),
      runs.length
        ? runTable(runs)
        : empty("No runs", "A finished run is kept for ", code("delivery.dedup_window"), "."),
      pages(runs.length === PAGE && link("workflows", { ...chosen, before: runs.at(-1).seq }, "Older runs")),
    ];
  }
  const query = new URLSearchParams({ ...chosen, limit: PAGE });
  live(content, { load: () => Promise.all([request("workflows"), request(`workflows/runs?${query}`)]), draw, signal });
}

export const runTable = (runs) => table(RUN, runs, { key: (run) => run.seq, isLog: true });

const RUN = [
  ["Created", (run) => format.date(run.created), "tight"],
  ["Workflow", (run) => run.workflow, "name"],
  ["Run", (run) => link("workflows", { workflow: run.workflow, id: run.run_id }, code(run.run_id)), "name lead"],
  ["State", (run) => badge(run.state), "tight"],
  ["Ended", (run) => (run.ended ? format.time(run.ended) : format.NONE), "figure"],
  ["Cause", reason, "wide"],
];
