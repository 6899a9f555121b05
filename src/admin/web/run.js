// One workflow run: its steps, and its compensations.

import { request, segment } from "./api.js";
import { html, svg } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, block, card, cause, code, link, messageLink, muted, reply, table, toneOf } from "./parts.js";

const MAX_CALLS = 20;
const MAX_COMPENSATIONS = 200;

export function oneRun({ root, parameters, signal }) {
  const content = html("div", {});
  root.append(card("Workflow run", link("workflows", {}, "All runs"), content));
  const workflow = new URLSearchParams([...parameters].filter(([name]) => name === "workflow"));
  const path = (rest = "") => `workflows/runs/${segment(parameters.get("id"))}${rest}?${workflow}`;
  let said, isBusy;

  async function change(done, rest, method) {
    [said, isBusy] = [null, true];
    view.redraw();
    const outcome = await request(path(rest), method).then(
      () => html("b", {}, `${done} at ${format.time(Date.now())}. `),
      (error) => html("b", { class: "failing", role: "alert" }, error.message, " "),
    );
    await view.refresh();
    [said, isBusy] = [outcome, false];
    view.redraw();
  }
  const cancel = () => confirm("Cancel this run, and compensate its steps?") && change("Cancelled", "", "DELETE");
  const retry = () => change("Retried", "/retry", "POST");

  function controls(run) {
    const failed = run.state === "failed" && compensations(run).find((one) => one.isLast && one.error);
    const buttons = [
      run.state === "running" && !run.error && html("button", { class: "danger", onclick: cancel }, "Cancel run"),
      run.state === "failed" && html("button", { onclick: retry }, "Retry compensation"),
    ];
    const present = [
      "The run is ",
      said && "now ",
      badge(run.state === "running" && run.error ? "compensating" : run.state),
      failed && [" as ", code(failed.action), " could not undo ", code(failed.step), ": ", cause(failed.error)],
    ];
    return html(
      "div",
      { class: "bulk" },
      html("div", { role: "status" }, said?.cloneNode(true), present),
      html("div", { class: "tools" }, isBusy ? muted("Working…") : buttons),
    );
  }

  function draw(run) {
    const facts = [" · started ", format.date(run.created), " · trace ", code(run.trace_id)];
    return [
      html("p", { class: "about" }, html("b", {}, run.workflow), " ", code(run.run_id), muted(facts)),
      (run.error || run.waiting) && html("p", { class: "about" }, reason(run)),
      run.evaluating && html("p", { class: "about" }, "Evaluating the expressions of ", code(run.evaluating), "."),
      controls(run),
      html("section", { "aria-label": "Steps" }, stepTable(run)),
      compensationTable(run),
      html(
        "div",
        { class: "halves" },
        block("Input", format.json(run.input ?? null)),
        "output" in run && block("Output", format.json(run.output)),
      ),
    ];
  }
  const view = live(content, { load: async () => request(path()), draw, signal });
}

/** Why a run has failed, or else why it waits. */
export function reason({ error, waiting }) {
  const { step } = error ?? waiting ?? {};
  return [step && [code(step), " "], !error && waiting && "waits: ", cause(error ?? waiting)];
}

const took = ({ started_ms, ended_ms }) => format.milliseconds(ended_ms >= started_ms ? ended_ms - started_ms : null);

function stepTable(run) {
  const steps = Object.entries(run.steps).map(([name, step]) => ({ name, ...step }));
  const last = Math.max(1, ...steps.map((step) => step.ended_ms ?? step.started_ms ?? 0));
  // An open step runs on past all that has ended.
  const end = run.state === "running" ? last * 1.2 : last;
  const name = ({ name, needs }) => [
    html("b", {}, name),
    needs.length > 0 && html("div", {}, muted("after ", needs.join(", "))),
  ];
  const columns = [
    ["Step", name, "lead"],
    ["State", (step) => badge(step.state), "tight"],
    ["Timeline", (step) => bar(step, end), "timeline"],
    ["Took", took, "figure"],
    ["Calls", calls, "wide"],
  ];
  return table(columns, steps, { key: (step) => step.name });
}

function bar({ started_ms, ended_ms, state }, end) {
  if (typeof started_ms !== "number") return null;
  const percent = (time) => `${((99 * time) / end).toFixed(1)}%`;
  const width = percent(Math.max((ended_ms ?? end) - started_ms, end / 100));
  const drawing = {
    width: "100%",
    height: 10,
    role: "img",
    "aria-label": `Started after ${format.milliseconds(started_ms)}`,
  };
  return svg("svg", drawing, svg("rect", { class: toneOf(state), x: percent(started_ms), width, height: 10, rx: 2 }));
}

/** At most `most` of `all`. Those that went wrong must not be among the ones left out. */
function excerpt(all, most, isWrong) {
  const shown =
    all.length > most ? all.toSorted((one, other) => !!isWrong(other) - !!isWrong(one)).slice(0, most) : all;
  return [shown, all.length > most && muted(`and ${format.count(all.length - most)} more`)];
}

function calls(step) {
  const [shown, rest] = excerpt(step.calls, MAX_CALLS, (call) => call.error || call.compensation_error || call.waiting);
  const lines = shown.map(({ to, action, message_id, state, error, waiting, warning }) => [
    html(
      "div",
      {},
      link("message", { id: message_id }, format.name(to), " ", action),
      " ",
      step.calls.length > 1 && badge(state),
    ),
    error && html("div", {}, cause(error), reply(error)),
    waiting && html("div", {}, "Waits: ", cause(waiting)),
    warning && html("div", {}, badge("warning", "warn"), " ", warning),
  ]);
  const own = step.error && !shown.some((call) => call.error) && html("div", {}, cause(step.error), reply(step.error));
  return [lines, own, rest];
}

/** Each attempt at each compensation, in the order in which they began. */
function compensations(run) {
  const ofCall = (step, { compensation, state, compensation_error: error }, index) => {
    if (!compensation && !error) return [];
    // One whose expression failed was never sent, and the former release kept no attempts.
    const { attempts = [], ...sent } = compensation ?? {};
    const all = attempts.length ? attempts : [{ state, error }];
    return all.map((attempt, number) => {
      const isLast = number === all.length - 1;
      return { step, key: `${step} ${index} ${number}`, number, isLast, ...sent, ...attempt };
    });
  };
  const all = Object.entries(run.steps).flatMap(([name, step]) =>
    step.calls.flatMap((call, index) => ofCall(name, call, index)),
  );
  return all.sort((one, other) => (one.started_ms ?? 0) - (other.started_ms ?? 0));
}

function compensationTable(run) {
  const [shown, rest] = excerpt(compensations(run), MAX_COMPENSATIONS, (one) => one.isLast && one.error);
  const below = ({ payload, isLast }) =>
    isLast && payload !== undefined && html("pre", { class: "excerpt" }, muted("Payload "), JSON.stringify(payload));
  return (
    shown.length > 0 &&
    html(
      "section",
      { class: "compensations", "aria-label": "Compensations" },
      html("h3", {}, "Compensations"),
      table(COMPENSATION, shown, { key: (one) => one.key, below }),
      rest,
    )
  );
}

const COMPENSATION = [
  ["Time", (one) => (one.time ? html("time", { title: one.time }, format.time(one.time)) : format.NONE), "tight"],
  ["Undoes", (one) => [html("b", {}, one.step), one.is_retry && [" ", badge(`retry ${one.number}`)]], "name lead"],
  ["To", (one) => one.to && format.name(one.to), "name"],
  ["Action", (one) => one.action, "name"],
  ["Message", (one) => one.message_id && messageLink(one.message_id), "name"],
  ["Took", took, "figure"],
  ["Outcome", ({ state, error }) => [badge(state), " ", cause(error), error && reply(error)], "wide"],
];
