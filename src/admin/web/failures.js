// What has gone wrong lately: calls, and workflow runs.

import { request } from "./api.js";
import { callFilter } from "./call-filter.js";
import { html } from "./dom.js";
import { live } from "./live.js";
import { CALL, card, empty, table } from "./parts.js";
import { failedRuns, runTable } from "./workflows.js";

const MAX_RUNS = 20;

export function failures({ root, parameters, signal }) {
  const apply = html("button", { class: "primary" }, "Apply");
  const { form, filter } = callFilter("failures", parameters, () => view.refresh(), apply);
  const content = html("div", {});
  root.append(card("Failures", null, form, content));

  async function load() {
    const query = new URLSearchParams(filter());
    return { calls: await request(`failures?${query}`), runs: query.size ? [] : await failedRuns(MAX_RUNS) };
  }
  const view = live(content, { load, draw: ({ calls, runs }) => failureTables(calls, runs), signal });
}

// One message that is tried again and again must not hide the others.
const key = ({ side, peer, message_id, error, cause }) => JSON.stringify([side, peer, message_id, error, cause]);
const withoutRepeats = (calls) =>
  [...Map.groupBy(calls, key).values()].map((same) => ({ ...same[0], repeats: same.length - 1 }));

export function failureTables(calls, runs) {
  const hint = "A sidecar remembers its last 1,000 failed calls, until it restarts.";
  return [
    runs.length > 0 && [
      html("section", { "aria-label": "Runs" }, html("h3", {}, "Runs that failed or were compensated"), runTable(runs)),
      html("h3", {}, "Calls"),
    ],
    calls.length ? table(CALL, withoutRepeats(calls), { key, isLog: true }) : empty("No call has failed", hint),
  ];
}
