// Durable messages that are on their way: why they wait, and a way to cancel them.

import { Actions, keyOf, pathOf } from "./actions.js";
import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, card, cause, direction, empty, link, messageLink, muted, pages, table } from "./parts.js";

const PAGE = 100;

const CANCEL = {
  name: "Cancel",
  doing: "Cancelling",
  question: (which) => `Cancel ${which}? This cannot be undone.`,
  isDestructive: true,
  request: (message) => ["DELETE", pathOf("messages", message)],
  done({ cancelled, requested }, amount) {
    if (!requested) return `Cancelled${amount(cancelled)}`;
    return cancelled
      ? `Cancelled${amount(cancelled)}, and asked to cancel ${format.count(requested)} more`
      : `Asked to cancel${amount(requested)}`;
  },
};

export function waiting({ root, parameters, signal }) {
  const filter = Object.fromEntries([...parameters].filter(([name]) => name === "peer" || name === "state"));
  const after = parameters.get("after");
  const content = html("div", {});
  root.append(
    card("Waiting messages", (filter.peer || filter.state) && link("waiting", {}, "All peers and states"), content),
  );
  const actions = new Actions("message", [CANCEL], () => view);

  async function list() {
    const query = new URLSearchParams({ ...filter, ...(after && { after }), limit: PAGE });
    const [backlog, { messages, next }] = await Promise.all([request("backlog"), request(`messages?${query}`)]);
    const chosen = filter.peer || filter.state ? await request(`backlog?${new URLSearchParams(filter)}`) : backlog;
    return { backlog, chosen, messages: messages.map((message) => ({ ...message, to: message.peer })), next };
  }

  function choice(wanted, ...text) {
    const option = link("waiting", wanted, text);
    option.setAttribute("aria-current", String(wanted.peer === filter.peer && wanted.state === filter.state));
    return option;
  }

  const peerColumns = [
    ["Peer", ({ side, peer }) => [direction(side), choice({ peer }, format.name(peer))], "name lead"],
    ["Waiting", (queue) => amount([queue]), "figure"],
    [
      "By state",
      ({ peer, states }) =>
        html(
          "div",
          { class: "choices" },
          Object.entries(states).map(([state, count]) => choice({ peer, state }, `${state} ${format.count(count)}`)),
        ),
    ],
    ["Last error", ({ error }) => cause(error), "wide"],
  ];
  const why = ({ reason, error }) => [format.sentence(reason), error && html("div", {}, cause(error))];
  const messageColumns = [
    ["Created", (message) => format.date(message.created), "tight"],
    ["Message", (message) => messageLink(message.message_id), "name lead"],
    ["Peer", (message) => [direction(message.side), format.name(message.peer)], "tight"],
    ["Action", (message) => message.action, "name"],
    ["State", (message) => !message.isGone && badge(message.cancelling ? "cancelling" : message.state), "tight"],
    ["Why it waits", (message) => actions.outcome(message, why(message)), "wide"],
    ["", (message) => message.cancellable && !message.cancelling && actions.buttons(message), "buttons"],
  ];

  function bulk(chosen) {
    const { peer, state } = filter;
    const sent = chosen.filter((queue) => queue.side === "outbound");
    const scope = {
      label: sent.some((queue) => queue.capped) ? `all (${amount(sent)})` : `all ${amount(sent)}`,
      which: `${amount(sent)} ${state ?? "waiting"} messages to ${format.name(peer ?? "")}, and any that join them meanwhile`,
      requests: () => [() => ["DELETE", `messages?${new URLSearchParams(filter)}`]],
    };
    const hint = !peer && sent.length > 0 && muted(" · Choose a peer to cancel all of its messages.");
    return actions.bulk([describe(chosen, filter), hint], peer && sent.length > 0 && scope);
  }

  const draw = ({ backlog, chosen, messages, next }) => [
    backlog.length > 0 &&
      html(
        "section",
        { "aria-label": "By peer" },
        table(peerColumns, backlog, { key: ({ side, peer }) => `${side} ${peer}` }),
      ),
    bulk(chosen),
    actions.rows(messages).length
      ? html(
          "section",
          { class: "messages", "aria-label": "Messages" },
          table(messageColumns, actions.rows(messages), { key: keyOf }),
        )
      : empty(
          after ? "No more messages" : "Nothing is waiting",
          "A durable message is here until its agent has answered.",
        ),
    pages(
      after && link("waiting", filter, "First page"),
      next && link("waiting", { ...filter, after: next }, "Next page"),
    ),
  ];
  const view = live(content, { load: () => actions.load(list), draw, signal });
}

function amount(queues) {
  const sum = queues.reduce((sum, queue) => sum + queue.total, 0);
  return `${queues.some((queue) => queue.capped) ? "at least " : ""}${format.count(sum)}`;
}

function describe(queues, { peer, state }) {
  const count = amount(queues);
  const words = [
    count,
    count === "1" ? "message waits" : "messages wait",
    peer && `for ${format.name(peer)}`,
    state && `as ${state}`,
  ];
  return words.filter(Boolean).join(" ");
}
