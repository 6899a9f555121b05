// Keeps a part of the page fresh.

import { Outage } from "./api.js";
import { show } from "./dom.js";
import { empty, failure } from "./parts.js";

const RETRY_SECONDS = 1;
const MAX_REMEMBERED = 20;

// The last data at each address, for a reader who goes back to it during an outage.
const remembered = new Map();

/** Runs `task` now and then `seconds()` after each run, until `signal` aborts. Gives a function that runs it at once. */
export function poll(task, seconds, signal) {
  let timer;
  let running = Promise.resolve();
  const run = async () => {
    clearTimeout(timer);
    if (signal?.aborted) return;
    await task().catch(reportError);
    timer = setTimeout(refresh, seconds() * 1000);
  };
  // One after another, so that an old response never replaces a newer one.
  const refresh = () => (running = running.then(run));
  refresh();
  return refresh;
}

/**
 * Shows `draw(await load())` in `parent`, anew every few `seconds`. The last data stays through an outage, which the
 * top of the page tells of. Gives `refresh`, which loads at once, and `redraw`, which does not load.
 */
export function live(parent, { load, draw, seconds = 2, signal }) {
  let [data, error] = [remembered.get(location.hash), null];

  function redraw() {
    const waiting = error ? empty("No answer yet") : empty("Loading…");
    const refusal = error && !(error instanceof Outage) && failure(error);
    show(parent, refusal, data === undefined ? !refusal && waiting : draw(data));
  }

  async function update() {
    // A tab that nobody sees costs the sidecar nothing.
    if (document.hidden) return;
    const address = location.hash;
    try {
      [data, error] = [await load(), null];
    } catch (thrown) {
      error = thrown;
      if (error.status < 500) data = undefined;
    }
    remembered.delete(address);
    remembered.set(address, data);
    if (remembered.size > MAX_REMEMBERED) remembered.delete(remembered.keys().next().value);
    redraw();
  }

  const refresh = poll(update, () => (error instanceof Outage ? RETRY_SECONDS : seconds), signal);
  document.addEventListener("visibilitychange", refresh, { signal });
  // Once the caller has what this returns, which `draw` may use.
  queueMicrotask(redraw);
  return { refresh, redraw };
}
