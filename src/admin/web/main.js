// Keeps the sidecar's status fresh, and shows the view that the address names.

import { Outage, request } from "./api.js";
import { catalog } from "./catalog.js";
import { deadLetters } from "./dead-letters.js";
import { html, show } from "./dom.js";
import { failures } from "./failures.js";
import * as format from "./format.js";
import { poll } from "./live.js";
import { message } from "./message.js";
import { overview } from "./overview.js";
import { badge, code, notice } from "./parts.js";
import { probe } from "./probe.js";
import { replicasOf, switcher } from "./replicas.js";
import { record } from "./series.js";
import { tap } from "./tap.js";
import { waiting } from "./waiting.js";
import { workflows } from "./workflows.js";

// A view fills `root`, stops its work when `signal` aborts, and may give a function that takes each new status.
const VIEWS = new Map([
  ["overview", ["Overview", overview]],
  ["failures", ["Failures", failures]],
  ["tap", ["Tap", tap]],
  ["message", ["Message", message]],
  ["waiting", ["Waiting", waiting]],
  ["dead-letters", ["Dead letters", deadLetters]],
  ["workflows", ["Workflows", workflows]],
  ["catalog", ["Catalog", catalog]],
  ["probe", ["Instances", probe]],
]);
// Instances are those of one peer, so only a link leads there.
const TABS = [...VIEWS].filter(([name]) => name !== "probe");
const DAY = 86400;
// Together under 5 s, within which a frozen sidecar is noticed.
const [STATUS_SECONDS, SILENCE_MS] = [2, 2000];

let status, updatedAt, current;
let replicas = [];

function route() {
  const [, wanted, query] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  const name = VIEWS.has(wanted) ? wanted : "overview";
  const [title, view] = VIEWS.get(name);
  const [root, stop] = [html("div", { class: name, tabindex: -1 }), new AbortController()];
  const container = document.getElementById("view");
  const hadFocus = container.contains(document.activeElement);
  current?.stop.abort();
  container.replaceChildren(root);
  if (hadFocus) root.focus({ preventScroll: true });
  current = {
    name,
    title,
    stop,
    onStatus: view({ root, parameters: new URLSearchParams(query), signal: stop.signal }),
  };
  showFrame();
  // After the view has drawn the data that it remembers.
  queueMicrotask(() => scrollTo(0, history.state?.scrollY ?? 0));
}

function showFrame() {
  const sum = (member) => status?.peers.reduce((sum, peer) => sum + (peer[member] ?? 0), 0);
  const counts = {
    waiting: [sum("backlog") + status?.inbox_backlog, "busy"],
    "dead-letters": [sum("dead_letters"), "bad"],
  };
  const tabs = TABS.map(([name, [title]]) => {
    const [count, tone] = counts[name] ?? [];
    const mark = count > 0 && [" ", badge(format.count(count), tone)];
    return html("a", { href: `#${name}`, "aria-current": name === current.name && "page" }, title, mark);
  });
  show(document.querySelector("nav"), tabs);
  show(document.getElementById("replicas"), switcher(replicas));
  if (!status) return;
  document.title = `${current.title} · ${format.name(status.agent)} · a2a-sidecar`;
  current.onStatus?.(status);
}

function showIdentity(state) {
  const about = `Version ${status.version}, running for ${format.span(status.uptime_s)}`;
  show(document.getElementById("identity"), html("h1", { title: about }, status.agent), state);
}

function warnings({ state, faults, reload_failed, store_error, certificate, brokers, needs_restart, config }) {
  const left = certificate.expires_in_s;
  const expiry = left > 0 ? `expires in ${format.span(left)}` : "has expired";
  return [
    state === "down" &&
      (config.app?.stdio
        ? notice("bad", "The MCP server cannot start. The sidecar's log says why.")
        : notice(
            "bad",
            "The agent fails its health check. Check that it listens at ",
            code(config.app?.url ?? "app.url"),
            ".",
          )),
    store_error && notice("bad", "Durable messages are refused: ", store_error),
    Object.entries(brokers).map(
      ([name, isUp]) => !isUp && notice("bad", "The broker ", code(name), " is not connected. The log says why."),
    ),
    needs_restart.length > 0 && notice("warn", "A restart is needed for ", code(needs_restart.join(", ")), "."),
    left < DAY && notice("warn", `This sidecar's certificate ${expiry}.`),
    reload_failed &&
      notice("warn", "The last reload failed, so the old config is in force. The log names the mistake."),
    faults.map(({ route, action, fault }) =>
      notice(
        "warn",
        "Faults are injected on ",
        code(route),
        action && [" for ", code(action)],
        ": ",
        code(
          Object.entries(fault)
            .map((pair) => pair.join(": "))
            .join(", "),
        ),
      ),
    ),
  ];
}

function showOutage(error) {
  const age = updatedAt && ` What you see is from ${format.time(updatedAt)}.`;
  show(document.getElementById("notices"), notice("bad", error.message, age, " Trying again."));
  if (status) showIdentity(badge("no answer", "bad"));
  document.body.classList.add("stale");
}

async function refresh() {
  // The request goes on, as a sidecar that is only slow would otherwise never be heard.
  const silence = setTimeout(showOutage, SILENCE_MS, new Outage());
  try {
    status = await request("status");
  } catch (error) {
    return showOutage(error);
  } finally {
    clearTimeout(silence);
  }
  updatedAt = Date.now();
  document.body.classList.remove("stale");
  record(status, updatedAt);
  show(document.getElementById("notices"), warnings(status));
  showIdentity(badge(status.state.replace("_", " ")));
  showFrame();
}

async function refreshReplicas() {
  replicas = await replicasOf().catch(() => replicas);
  showFrame();
}

// Back leads to where the reader was in a list. The browser would scroll there before the view is drawn.
history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ scrollY }, ""));
addEventListener("hashchange", route);
route();
poll(refresh, () => STATUS_SECONDS);
poll(refreshReplicas, () => 5);
