// Dead letters, to read, replay or drop.

import { Actions, keyOf, pathOf, presentState, stateOf } from "./actions.js";
import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { historyOf } from "./message.js";
import { block, card, cause, code, empty, link, pages, reply, table } from "./parts.js";

const PAGE = 100;
// The most dead letters that the sidecar returns in one response.
const MAX_RESPONSE = 1000;

const VERBS = [
  {
    name: "Replay",
    doing: "Replaying",
    question: (which) => `Replay ${which}?`,
    request: (letter) => ["POST", pathOf("dead-letters", letter, "/replay")],
    requestForAll: ["POST", "dead-letters/replay"],
    done: ({ replayed }, amount) => `Replayed${amount(replayed)}`,
    stillListed: "It has failed again: ",
  },
  {
    name: "Drop",
    doing: "Dropping",
    question: (which) => `Drop ${which}? This cannot be undone.`,
    isDestructive: true,
    request: (letter) => ["DELETE", pathOf("dead-letters", letter)],
    requestForAll: ["DELETE", "dead-letters"],
    done: ({ dropped }, amount) => `Dropped${amount(dropped)}`,
  },
];

export const deadLetters = (view) => (view.parameters.has("id") ? oneLetter(view) : allLetters(view));

function allLetters({ root, parameters, signal }) {
  const after = parameters.get("after");
  const content = html("div", {});
  root.append(card("Dead letters", null, content));
  const actions = new Actions("dead letter", VERBS, () => view);

  async function list() {
    const letters = await request(`dead-letters?${new URLSearchParams({ after: after ?? 0 })}`);
    const hasAll = !after && letters.length < MAX_RESPONSE;
    const total = hasAll ? letters.length : (await request("dead-letters?count=true")).count;
    const next = letters.length > PAGE && letters[PAGE - 1].seq;
    return { messages: letters.slice(0, PAGE), all: hasAll && letters, total, next };
  }

  function scope({ all, total }) {
    const [label, which] = [`all ${format.count(total)}`, format.counted(total, "dead letter")];
    // Each is addressed by its id, so that one that arrived after the list was shown is not affected.
    if (all) return { label, which, requests: (verb) => all.map((letter) => () => verb.request(letter)) };
    return {
      label,
      which: `all ${which}, and any that arrive meanwhile`,
      requests: (verb) => [() => verb.requestForAll],
    };
  }

  const draw = (data) => [
    actions.bulk(format.counted(data.total, "dead letter"), data.total > 0 && scope(data)),
    actions.rows(data.messages).length
      ? letterTable(data.messages, actions)
      : empty(after ? "No more dead letters" : "No dead letters", "An undeliverable durable message waits here."),
    pages(
      after && link("dead-letters", {}, "First page"),
      data.next && link("dead-letters", { after: data.next }, "Next page"),
    ),
  ];
  const view = live(content, { load: () => actions.load(list), draw, signal });
}

function oneLetter({ root, parameters, signal }) {
  const wanted = { message_id: parameters.get("id"), seq: parameters.get("seq") };
  const content = html("div", {});
  const tools = [
    link("message", { id: wanted.message_id }, "Its history"),
    link("dead-letters", {}, "All dead letters"),
  ];
  root.append(card("Dead letter", tools, content));
  const actions = new Actions("dead letter", VERBS, () => view);
  const unlessGone = (error) => (error.code === "not_found" ? [] : Promise.reject(error));
  let messages, version;

  // A letter comes with its message, which may be large. So it is fetched again only when something has happened to it.
  async function list() {
    const latest = format.json([actions.changes, await historyOf(wanted.message_id)]);
    if (latest !== version) messages = await request(pathOf("dead-letters", wanted)).catch(unlessGone);
    version = latest;
    return { messages };
  }

  async function load() {
    const { messages } = await actions.load(list);
    return { messages, now: messages.length === 0 && (await stateOf(wanted)) };
  }

  function draw({ messages, now }) {
    if (actions.rows(messages).length > 0) return letterTable(messages, actions);
    if (now) return empty("Not a dead letter now", presentState(now));
    return empty("No such dead letter", "It may have been replayed or dropped.");
  }
  const view = live(content, { load, draw, signal });
}

/** The agent's error body comes only with a single letter, as it is a payload. */
function answer(letter) {
  const { message_id, seq, reply_status, message } = letter;
  if (message || "reply" in letter) return reply(letter);
  return reply_status && [" · ", link("dead-letters", { id: message_id, seq }, "The agent's answer")];
}

function letterTable(letters, actions) {
  const columns = [
    ["Created", (letter) => format.date(letter.created), "tight"],
    ["Message", ({ message_id, seq }) => link("dead-letters", { id: message_id, seq }, code(message_id)), "name lead"],
    ["To", (letter) => format.name(letter.to), "name"],
    ["Action", (letter) => letter.action, "name"],
    ["Attempts", (letter) => letter.attempts, "figure"],
    ["Replays", (letter) => letter.replays, "figure"],
    ["Cause", (letter) => actions.outcome(letter, [cause(letter.error), answer(letter)]), "wide"],
    ["", (letter) => actions.buttons(letter), "buttons"],
  ];
  const below = (letter) => letter.message && block("The message", format.json(letter.message));
  return table(columns, actions.rows(letters), { key: keyOf, below });
}
