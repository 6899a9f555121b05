// Live calls. The sidecar is watched only while this view is shown and not paused.

import { lines, open } from "./api.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";
import { CALL, block, card, code, empty, failure, field, muted, table } from "./parts.js";

const KEPT = 200;
const REDRAW_MS = 250;
const FILTERS = [
  ["peer", "Peer", "stock"],
  ["action", "Action", "reserve"],
  ["session", "Session", "a session's id"],
  ["status", "Status", "error, 5xx, timeout"],
];

export function tap({ root, parameters, signal }) {
  const inputs = FILTERS.map(([name, label, placeholder]) =>
    field(
      label,
      html("input", { name, placeholder, value: parameters.get(name), autocomplete: "off", spellcheck: "false" }),
    ),
  );
  // Not kept in the address: a link must not reveal payloads.
  const payloads = html("input", { type: "checkbox", onchange: () => form.requestSubmit() });
  const toggle = html("button", { type: "button", onclick: () => (watch ? pause() : start()) });
  const form = html(
    "form",
    { onsubmit },
    inputs,
    html("label", { class: "check" }, payloads, "Show payloads"),
    html("button", { class: "primary" }, "Apply"),
    toggle,
  );
  const [state, list] = [html("span", {}), html("div", {})];
  root.append(card("Live calls", state, form, list));

  let [calls, seen, lost] = [[], 0, 0];
  let watch, isWatching, error, timer;
  const filters = () => new URLSearchParams([...new FormData(form)].filter(([, value]) => value !== ""));

  function onsubmit(event) {
    event.preventDefault();
    history.replaceState(null, "", `#tap?${filters()}`);
    [calls, seen, lost] = [[], 0, 0];
    start();
  }

  function pause() {
    watch?.abort();
    [watch, isWatching] = [null, false];
    draw();
  }

  async function start() {
    watch?.abort();
    const own = (watch = new AbortController());
    const query = filters();
    if (payloads.checked) query.set("payloads", "true");
    [error, isWatching] = [null, false];
    draw();
    let cause = new Error("The sidecar has ended the stream.");
    try {
      for await (const line of lines(await open(`tap?${query}`, { signal: own.signal }))) {
        if (own.signal.aborted) return;
        take(line);
      }
    } catch (thrown) {
      if (!isWatching) cause = thrown;
    }
    if (own.signal.aborted) return;
    error = cause;
    pause();
  }

  function take(line) {
    if (line.event === "watching") isWatching = true;
    if (line.event === "lost") lost += line.count;
    if (line.event === "call") calls = [{ ...line, number: ++seen }, ...calls.slice(0, KEPT - 1)];
    timer ??= setTimeout(draw, REDRAW_MS);
  }

  function draw() {
    clearTimeout(timer);
    timer = null;
    const doing = isWatching ? "Watching" : watch ? "Connecting" : error ? "Stopped" : "Paused";
    const counts = [
      format.counted(seen, "call"),
      seen > KEPT && `the last ${KEPT} shown`,
      lost && `${format.count(lost)} missed`,
    ];
    show(state, muted([doing, ...counts].filter(Boolean).join(" · ")));
    show(toggle, watch ? "Pause" : "Resume");
    const hint = "A call through this sidecar appears here when it ends, if it passes the filters.";
    const rows = calls.length
      ? table(CALL, calls, { key: (call) => call.number, below })
      : !error && empty("No calls yet", hint);
    show(list, error && failure(error), rows);
  }

  signal.addEventListener("abort", pause);
  start();
}

function below({ request, response, session_id, trace_id }) {
  const payload = (title, { bytes, text, truncated }) =>
    block(`${title}, ${format.counted(bytes, "byte")}${truncated ? ", cut short" : ""}`, text ?? "(not text)");
  return (
    request && [
      html("div", { class: "halves" }, payload("Request", request), response && payload("Response", response)),
      muted("Session ", code(session_id), " · Trace ", code(trace_id)),
    ]
  );
}
