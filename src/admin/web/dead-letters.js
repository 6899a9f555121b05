// Dead letters, to read, replay or drop.

import { ask, poll, segment } from "./api.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";
import { block, card, cause, empty, failure, link, messageLink, notice, table } from "./parts.js";

const PAGE = 100;

export function deadLetters({ root, parameters, signal }) {
  const [id, after] = [parameters.get("id"), parameters.get("after")];
  const [tools, list] = [html("div", { class: "tools" }), html("div", {})];
  const outcome = html("div", { role: "status", tabindex: -1 });
  root.append(card(id ? "Dead letter" : "Dead letters", tools, outcome, list));
  const path = (id) => (id === null ? "dead-letters" : `dead-letters/${segment(id)}`);

  async function change(verb, id) {
    const which = id === null ? "all dead letters" : `the dead letter ${id}`;
    if (verb === "Drop" && !confirm(`Drop ${which}? This cannot be undone.`)) return;
    if (verb === "Replay" && id === null && !confirm(`Replay ${which}?`)) return;
    try {
      const { replayed, dropped } = await (verb === "Drop"
        ? ask(path(id), "DELETE")
        : ask(`${path(id)}/replay`, "POST"));
      const done =
        verb === "Drop"
          ? `Dropped ${format.counted(dropped, "message")}`
          : `Replayed ${format.counted(replayed, "message")}`;
      show(outcome, notice("good", done, id !== null && [": ", messageLink(id)]));
    } catch (error) {
      show(outcome, failure(error));
    }
    // The button that had the focus is about to go.
    outcome.focus({ preventScroll: true });
    refresh();
  }

  function buttons(id) {
    return ["Replay", "Drop"].map((verb) => {
      // The second click of a double click could land on the next row's button.
      const onclick = (event) => event.detail <= 1 && change(verb, id);
      const text = id === null ? `${verb} all` : verb;
      return html(
        "button",
        { onclick, class: verb === "Drop" && "danger", "aria-label": id !== null && `${verb} ${id}` },
        text,
      );
    });
  }

  const columns = [
    ["Created", (letter) => format.date(letter.created), "tight"],
    [
      "Message",
      (letter) => link("dead-letters", { id: letter.message_id }, html("code", {}, letter.message_id)),
      "name",
    ],
    ["To", (letter) => format.name(letter.to), "name"],
    ["Action", (letter) => letter.action, "name"],
    ["Attempts", (letter) => letter.attempts, "figure"],
    ["Replays", (letter) => letter.replays, "figure"],
    ["Cause", (letter) => cause(letter.error), "wide"],
    ["", (letter) => html("div", { class: "tools" }, buttons(letter.message_id)), "tight"],
  ];
  const below = (letter) => letter.message && block("The message", format.json(letter.message));

  async function load() {
    try {
      const letters = await ask(id ? path(id) : `dead-letters?${new URLSearchParams({ after: after ?? 0 })}`).catch(
        (error) => {
          if (error.code === "not_found") return [];
          throw error;
        },
      );
      const shown = letters.slice(0, PAGE);
      const none = id
        ? empty("No such dead letter", "It may have been replayed or dropped.")
        : empty(after ? "No more dead letters" : "No dead letters", "A durable message that is given up waits here.");
      show(list, shown.length ? table(columns, shown, { key: (letter) => letter.seq, below }) : none);
      show(
        tools,
        id && link("message", { id }, "Its history"),
        (id || after) && link("dead-letters", {}, id ? "All dead letters" : "First page"),
        letters.length > PAGE && link("dead-letters", { after: shown.at(-1).seq }, "Next page"),
        !id && shown.length > 0 && buttons(null),
      );
    } catch (error) {
      show(list, failure(error));
      show(tools);
    }
  }
  // One letter comes with its message, which may be large and does not change.
  const refresh = poll(load, id ? 60 : 3, signal);
}
