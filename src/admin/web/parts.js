// What the views are made of.

import { html } from "./dom.js";
import * as format from "./format.js";

const TONES = {
  good: ["up", "closed", "completed"],
  busy: ["sending", "delivered", "accepted", "published", "received", "waiting", "running"],
  warn: ["draining", "unresponsive", "half_open", "compensating", "compensated", "cancelling"],
  bad: ["down", "open", "dead", "failed", "compensation_failed"],
};
const MAX_SHOWN = 100_000;

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));

export function badge(word, tone = toneOf(word)) {
  return html("span", { class: `badge ${tone ?? ""}` }, word);
}

export const notice = (tone, ...text) => html("p", { class: `notice ${tone}` }, text);
export const failure = (error) => html("p", { class: "notice bad", role: "alert" }, error.message);
export const empty = (title, ...hint) => html("p", { class: "empty" }, html("strong", {}, title), hint);
export const muted = (...text) => html("span", { class: "muted" }, text);
export const code = (text) => html("code", {}, text);
export const field = (label, input) => html("label", { class: "field" }, label, input);
export const textInput = (attributes) => html("input", { autocomplete: "off", spellcheck: "false", ...attributes });

export function card(title, tools, ...content) {
  const head = html("div", { class: "head" }, html("h2", {}, title), html("div", { class: "tools" }, tools));
  return html("section", { class: "card", "aria-label": title }, head, content);
}

export function block(title, text) {
  const cut = text.length > MAX_SHOWN && muted(` (the first ${format.count(MAX_SHOWN)} characters)`);
  return html(
    "div",
    { class: "block" },
    html("h3", {}, title, cut),
    text !== "" && html("pre", { tabindex: 0 }, text.slice(0, MAX_SHOWN)),
  );
}

export const address = (view, parameters) => `#${view}?${new URLSearchParams(parameters)}`;

/** A link to a view of this page. */
export function link(view, parameters, ...text) {
  const href = address(view, parameters);
  return html("a", { href, "data-key": href }, text);
}

export const messageLink = (id) => link("message", { id }, code(id));

/** A sidecar's error, with the config key that would change it. */
export function cause(error) {
  return error && [badge(error.code, "bad"), " ", error.detail, error.key && muted(" · see ", code(error.key))];
}

/** The body that the agent gave with an error. */
export function reply({ reply_status, reply }) {
  const text = typeof reply === "string" ? reply : JSON.stringify(reply);
  return text ? html("pre", { class: "excerpt" }, muted(`The agent's ${reply_status ?? "reply"}: `), text) : null;
}

/** The codes of failed calls with their counts. With `filter`, each leads to those calls. */
export function codes(counts, filter) {
  return Object.entries(counts).map(([status, count]) => {
    const mark = badge(`${status} ${format.count(count)}`, "bad");
    return [filter ? link("failures", { ...filter, status }, mark) : mark, " "];
  });
}

/**
 * `columns` are `[title, cell(item), class]`. In a narrow window a row wraps, and starts with its `lead`.
 * `key(item)` tells rows apart between refreshes, and `below(item)` may give content for a row under the item's.
 * In a log, new rows push old ones out.
 */
export function table(columns, items, { key, below, isLog } = {}) {
  const head = columns.map(([title, , kind]) => html("th", { scope: "col", class: kind }, title));
  const rows = items.map((item) => {
    const cells = columns.map(([title, cell, kind]) => html("td", { class: kind, "data-title": title }, cell(item)));
    const more = below && below(item);
    return html(
      "tbody",
      { "data-key": key?.(item) },
      html("tr", {}, cells),
      more && html("tr", { class: "below" }, html("td", { colspan: columns.length }, more)),
    );
  });
  const content = html("table", { class: isLog && "log" }, html("thead", {}, html("tr", {}, head)), rows);
  return html("div", { class: "scroll" }, content);
}

/** The links to a list's other pages. */
export const pages = (...links) => html("div", { class: "pages tools" }, links);

export const direction = (side) => muted(side === "outbound" ? "to " : "from ");

/** The columns of a call, as tap gives it. */
export const CALL = [
  ["Time", (call) => html("time", { title: call.time }, format.time(call.time)), "tight"],
  ["Peer", (call) => [direction(call.side), format.name(call.peer)], "name lead"],
  ["Action", (call) => [call.action, call.durable && muted(" · durable")], "name"],
  ["Message", (call) => messageLink(call.message_id), "name"],
  ["Took", (call) => format.milliseconds(call.duration_ms), "figure"],
  ["Attempts", (call) => call.tries, "figure"],
  ["Outcome", outcome, "wide"],
];

function outcome({ status, error, cause, repeats }) {
  return [
    badge([status, error].filter(Boolean).join(" ") || "ok", error ? "bad" : "good"),
    " ",
    cause,
    repeats > 0 && muted(` · and ${format.count(repeats)} earlier`),
  ];
}
