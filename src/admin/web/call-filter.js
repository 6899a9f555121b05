// The filter of Tap and of Failures.

import { html } from "./dom.js";
import * as format from "./format.js";
import { address, field, textInput } from "./parts.js";

const FIELDS = [
  ["peer", "Peer", "stock"],
  ["action", "Action", "reserve"],
  ["session", "Session", "a session's id"],
  ["status", "Status", "error, 5xx, timeout"],
];

const filled = (pairs) =>
  Object.fromEntries(pairs.map(([name, value]) => [name, value?.trim()]).filter(([, value]) => value));

/** A form that keeps its filter in the address of `view`. `filter()` gives the one that was last applied. */
export function callFilter(view, parameters, onApply, controls) {
  let applied = filled(FIELDS.map(([name]) => [name, parameters.get(name)]));
  function onsubmit(event) {
    event.preventDefault();
    const typed = filled([...new FormData(form)]);
    // Unlike a link, this leaves the view in place, and so the focus.
    if (format.json(typed) !== format.json(applied)) history.pushState(null, "", address(view, typed));
    applied = typed;
    onApply();
  }
  const inputs = FIELDS.map(([name, label, placeholder]) =>
    field(label, textInput({ name, placeholder, value: applied[name] })),
  );
  const form = html("form", { onsubmit }, inputs, controls);
  return { form, filter: () => applied };
}

/** As the sidecar filters new calls, for those that the page already has. */
export function passes({ peer, action, session, status }, call) {
  return (
    (!action || action === call.action) &&
    (!session || session === call.session_id) &&
    (!peer || isSamePeer(format.name(peer.toLowerCase()).replace(/^([^/:]+)\/any$/, "$1"), format.name(call.peer))) &&
    (!status ||
      status
        .toLowerCase()
        .split(/[\s,]+/)
        .some((word) => hasStatus(call, word)))
  );
}

/** An agent without a version stands for each of its versions. */
function isSamePeer(one, other) {
  return one === other || one === other.split("/")[0] || other === one.split("/")[0];
}

function hasStatus({ status, error }, word) {
  return [error ? "error" : "ok", error, status && `${status}`, status && `${Math.floor(status / 100)}xx`].includes(
    word,
  );
}
