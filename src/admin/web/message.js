// What this sidecar knows of one message.

import { request, segment } from "./api.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { CALL, badge, card, cause, empty, field, link, table, textInput } from "./parts.js";

const MEANINGS = {
  sending: "In the outbox; the recipient's sidecar does not have it yet.",
  delivered: "In the recipient's inbox.",
  accepted: "The agent has promised a later reply.",
  waiting: "In the inbox; the agent has not answered yet.",
  cancelled: "Cancelled, or dropped as a dead letter.",
};
const KEPT = "A sidecar knows the durable messages that it sent or received, and its last failed calls.";

export function message({ root, parameters, signal }) {
  const id = parameters.get("id");
  const input = textInput({ value: id, required: true, class: "long" });
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = `message?${new URLSearchParams({ id: input.value.trim() })}`;
  };
  const form = html("form", { onsubmit }, field("Message id", input), html("button", { class: "primary" }, "Find"));
  const result = html("div", {});
  root.append(card("Where is my message?", null, form, result));
  if (!id) return show(result, empty("Enter a message's id", KEPT));

  const unknown = () => empty("No such message here", KEPT, " A direct call that succeeded leaves no record.");
  live(result, { load: () => historyOf(id), draw: (found) => (found ? history(found) : unknown()), signal });
}

/** All that this sidecar knows of an id, or `null`. */
export async function historyOf(id) {
  return request(`messages/${segment(id)}`).catch((error) =>
    error.code === "not_found" ? null : Promise.reject(error),
  );
}

/** Sent messages, with an event as one for each subscriber. */
export const copiesOf = (sent) => sent.flatMap((one) => (one.copies ?? [{}]).map((copy) => ({ ...one, ...copy })));

function history({ sent, received, failures }) {
  const section = (title, columns, rows) =>
    rows.length > 0 && html("section", { "data-key": title }, html("h3", {}, title), table(columns, rows));
  return [
    section("Sent from here", SENT, copiesOf(sent)),
    section("Received here", RECEIVED, received),
    section(
      "Failed calls and attempts",
      CALL.filter(([title]) => title !== "Message"),
      failures,
    ),
  ];
}

const PROGRESS = [
  ["Action", (one) => one.action, "name"],
  ["State", (one) => badge(one.state), "tight"],
  ["Attempts", (one) => one.attempts ?? format.NONE, "figure"],
  ["Outcome", outcome, "wide"],
];
const SENT = [
  ["Created", (one) => format.date(one.created), "tight"],
  ["To", (one) => [format.name(one.recipient), one.subscriber && ` → ${format.name(one.subscriber)}`], "name lead"],
  ...PROGRESS,
];
const RECEIVED = [
  ["Received", (one) => format.date(one.received), "tight"],
  ["From", (one) => format.name(one.sender), "name lead"],
  ...PROGRESS,
];

function outcome(one) {
  const letter = one.state === "dead" && link("dead-letters", { id: one.message_id }, "Show the dead letter");
  return [progress(one), letter && html("div", {}, letter)];
}

/** Why a message is in its state. */
export function progress({ state, error, failure, reply_status }) {
  if (error) return cause(error);
  if (failure) return [badge("refused", "warn"), " ", failure];
  return reply_status ? `The agent answered ${reply_status}.` : MEANINGS[state];
}
