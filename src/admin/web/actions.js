// Buttons that change stored messages. What became of a message is shown where its button was.

import { request, segment } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { copiesOf, historyOf, progress } from "./message.js";
import { badge, link } from "./parts.js";

const MAX_KEPT = 100;
const FINAL = ["completed", "cancelled"];

// Several messages may share an id, as the copies of an event do, and a seq may be used again. Both together name one.
export const keyOf = ({ side, message_id, seq }) => `${side} ${seq} ${message_id}`;

/** The path of one message in a `collection` of the API. */
export const pathOf = (collection, { message_id, seq }, rest = "") =>
  `${collection}/${segment(message_id)}${rest}${seq ? `?${new URLSearchParams({ seq })}` : ""}`;

/** What the outbox says now of a listed message, or `null` if it has forgotten it. */
export async function stateOf({ message_id, to, action }) {
  const copies = copiesOf((await historyOf(message_id))?.sent ?? []);
  const isIt = (copy) => (copy.subscriber ?? copy.recipient) === to && copy.action === action;
  return copies.find(isIt) ?? (copies.length === 1 ? copies[0] : null);
}

export function presentState(now) {
  if (!now) return "This sidecar has no record of it any more.";
  return [link("message", { id: now.message_id }, badge(now.state)), " ", now.state !== "cancelled" && progress(now)];
}

/**
 * The actions on one list of `noun`s. `view()` gives what `live` returned for the list. A verb has
 * - `name`, `doing` and `question(which)`, and `isDestructive` if even one row needs that question;
 * - `request(message)`, which gives the method and path that change one message;
 * - `done(counts, amount)`, which puts the counts of the sidecar's response in words;
 * - perhaps `stillListed`, the words for a message that is on the list afterwards.
 */
export class Actions {
  /** How many changes have ended. */
  changes = 0;
  #rows = new Map();
  #shown = [];
  #bulk;

  constructor(noun, verbs, view) {
    Object.assign(this, { noun, verbs, view });
  }

  /** What `list()` gives. Its `messages` also get, in their old places, those that a click has taken off the list. */
  async load(list) {
    // Only a list that is asked for after a change shows that change.
    const ended = [...this.#rows.values()].filter((row) => !row.isBusy);
    const data = await list();
    const listed = new Set(data.messages.map(keyOf));
    for (const row of ended) {
      const isListed = listed.has(keyOf(row.message));
      if (!isListed && row.now !== null && !FINAL.includes(row.now?.state)) row.now = await stateOf(row.message);
      row.isListed = isListed;
    }
    const messages = [...data.messages];
    for (const [index, message] of this.#shown.entries()) {
      if (this.#rows.has(keyOf(message)) && !listed.has(keyOf(message)))
        messages.splice(index, 0, { ...message, isGone: true });
    }
    this.#shown = messages;
    return { ...data, messages };
  }

  /** Of the messages that `load` gave, those to show. One that is gone stays only with the report of its click. */
  rows(messages) {
    return messages.filter((message) => !message.isGone || this.#rows.has(keyOf(message)));
  }

  /** The cell of a message's `cause`, with what the last click on its row did. */
  outcome(message, cause) {
    const row = this.#rows.get(keyOf(message));
    if (!row) return html("div", { role: "status" }, cause);
    const { verb, counts, isListed, now } = row;
    const present = isListed === false ? presentState(now) : (isListed || row.error) && cause;
    return html(
      "div",
      { role: "status" },
      report(row, () => ""),
      isListed && counts && verb.stillListed,
      present,
    );
  }

  buttons(message) {
    const row = this.#rows.get(keyOf(message));
    const which = `the ${this.noun} ${message.message_id} to ${format.name(message.to)}`;
    const buttons = this.verbs.map((verb) => {
      const act = () => (!verb.isDestructive || confirm(verb.question(which))) && this.#changeOne(verb, message);
      return button(verb, verb.name, act, `${verb.name} ${message.message_id}`);
    });
    return html("div", { class: "tools" }, (!row || (row.isListed ?? row.error)) && buttons);
  }

  /**
   * The buttons for many messages, beside `summary`, which says how many there are now. `scope` is absent if there is
   * nothing to change, or `{label, which, requests(verb)}`.
   */
  bulk(summary, scope) {
    const buttons = this.verbs.map((verb) => {
      const act = () => confirm(verb.question(scope.which)) && this.#changeMany(verb, scope.requests(verb));
      return scope && !this.#bulk?.isBusy && button(verb, `${verb.name} ${scope.label}`, act);
    });
    const said = this.#bulk && report(this.#bulk, (count) => ` ${format.counted(count, "message")}`);
    const status = html("div", { role: "status" }, said, said && summary && "Now: ", summary);
    return html("div", { class: "bulk" }, status, html("div", { class: "tools" }, buttons));
  }

  #changeOne(verb, message) {
    const row = { verb, message };
    this.#rows.set(keyOf(message), row);
    if (this.#rows.size > MAX_KEPT) this.#rows.delete(this.#rows.keys().next().value);
    return this.#run(row, [() => verb.request(message)]);
  }

  #changeMany(verb, requests) {
    this.#rows.clear();
    this.#bulk = { verb };
    return this.#run(this.#bulk, requests);
  }

  async #run(change, requests) {
    change.isBusy = true;
    this.view().redraw();
    // One after another, so that a session's messages keep their order.
    for (const next of requests) {
      try {
        const [method, path] = next();
        const response = await request(path, method);
        change.counts ??= {};
        for (const [name, count] of Object.entries(response)) {
          if (typeof count === "number") change.counts[name] = (change.counts[name] ?? 0) + count;
        }
      } catch (error) {
        change.error ??= error;
      }
    }
    Object.assign(change, { isBusy: false, time: Date.now() });
    this.changes += 1;
    this.view().redraw();
    this.view().refresh();
  }
}

function button(verb, text, act, label) {
  // The second click of a double click could land on a button that has taken the place of the first.
  const onclick = (event) => event.detail <= 1 && act();
  return html("button", { onclick, class: verb.isDestructive && "danger", "aria-label": label }, text);
}

function report({ verb, isBusy, counts, error, time }, amount) {
  if (isBusy) return html("b", {}, `${verb.doing}… `);
  return [
    counts && html("b", {}, `${verb.done(counts, amount)} at ${format.time(time)}. `),
    error && html("b", { class: "failing", role: "alert" }, error.message, " "),
  ];
}
