// One skill, and a form to try it.

import { HOME, parse, request, segment, send, textOf } from "./api.js";
import { html, show } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, block, card, cause, code, empty, failure, link, messageLink, muted, table } from "./parts.js";
import { example, fields } from "./schema.js";

const MAX_REPLY = 1 << 20;
const MAX_CHOICES = 20;

function nameAndVersion(agent) {
  const [name, version = "any"] = format.name(agent).split("/");
  return `${segment(name)}/${segment(version)}`;
}

export const agentPath = (agent) => `api/v1/agents/${nameAndVersion(agent)}`;

export function traits({ read_only, idempotent }) {
  return read_only ? badge("read only", "good") : idempotent && badge("safe to repeat");
}

export function skill({ root, parameters, signal }) {
  const [agent, name] = [parameters.get("agent") ?? "", parameters.get("skill")];
  const [about, result] = [html("div", {}), html("div", { role: "status" })];
  const [payload, warning] = [html("textarea", { rows: 10, spellcheck: "false" }), html("span", { class: "muted" })];
  const form = html(
    "form",
    { onsubmit },
    html("label", { class: "field whole" }, "Payload, as JSON", payload),
    html("button", { class: "primary" }, "Run"),
    warning,
  );
  const trial = card("Try it", null, form, result);
  const tools = [link("catalog", { agent }, `All of ${format.name(agent)}`), link("catalog", {}, "All agents")];
  root.append(html("div", { class: "halves" }, card("Skill", tools, about), trial));
  trial.hidden = true;
  let isRunning = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isRunning) return;
    isRunning = true;
    show(result, muted("Running…"));
    show(result, await run(agent, name, payload.value).catch(failure));
    isRunning = false;
    result.scrollIntoView({ block: "nearest" });
  }

  async function load() {
    const { skills, error } = await request(agentPath(agent));
    return { found: skills.find((skill) => skill.name === name), error };
  }

  function draw({ found, error }) {
    if (!found) return empty("No such skill", error ?? "The agent does not have it, or this agent may not run it.");
    // Only once, as the payload is then the reader's.
    if (trial.hidden) [trial.hidden, payload.value] = [false, format.json(example(found.input_schema))];
    show(warning, found.read_only ? "This is a real call." : "This is a real call, and it may change things.");
    return description(agent, found);
  }
  live(about, { load, draw, seconds: 10, signal });
}

const FIELD = [
  ["Field", ({ name }) => code(name), "lead skill"],
  ["Type", ({ type, isRequired }) => [type, " ", isRequired && badge("required", "busy")], "tight"],
  ["Meaning", ({ description, choices }) => [description, " ", choices.length > 0 && muted(oneOf(choices))], "wide"],
];

function oneOf(choices) {
  const shown = choices.slice(0, MAX_CHOICES).map((choice) => JSON.stringify(choice));
  return `One of ${shown.join(", ")}${choices.length > MAX_CHOICES ? ", …" : ""}`;
}

function description(agent, skill) {
  const known = fields(skill.input_schema);
  const schemas = [
    skill.input_schema && block("Of the payload", format.json(skill.input_schema)),
    skill.output_schema && block("Of the reply", format.json(skill.output_schema)),
  ];
  return [
    html(
      "p",
      { class: "about" },
      html("b", {}, code(skill.name)),
      muted(" of ", format.name(agent)),
      " ",
      traits(skill),
    ),
    skill.description && html("p", { class: "about prose" }, skill.description),
    known.length > 0 && table(FIELD, known, { key: (field) => field.name }),
    html("details", {}, html("summary", {}, "Schemas"), schemas),
  ];
}

async function run(agent, name, body) {
  try {
    JSON.parse(body.trim() || "{}");
  } catch (error) {
    throw new Error(`Nothing was sent, as the payload is not JSON: ${error.message}`);
  }
  const began = performance.now();
  // This route is not relayed, and all replicas have the same rights.
  const response = await send(`${HOME}call/${nameAndVersion(agent)}/${segment(name)}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    // As it was typed, so that no number is rounded.
    body: body.trim(),
    // The response is an agent's. It must not steer the browser to a route of this listener, nor get or set cookies.
    redirect: "manual",
    credentials: "omit",
  });
  if (response.type === "opaqueredirect") throw new Error("The agent answered with a redirect, which is not followed.");
  const text = await textOf(response, MAX_REPLY);
  const took = muted(" in ", format.milliseconds(performance.now() - began));
  if (response.headers.has("sidecar-error")) {
    return html("p", { class: "about" }, badge(response.status, "bad"), took, html("div", {}, cause(parse(text))));
  }
  if (!response.headers.has("envelope-status")) {
    const id = decodeURIComponent(response.headers.get("envelope-correlation-id"));
    return html(
      "p",
      { class: "about" },
      badge(response.status, "busy"),
      " Its route is durable, so it is on its way as ",
      messageLink(id),
    );
  }
  const isSuccess = response.headers.get("envelope-status") !== "error";
  return [
    html("p", { class: "about" }, badge(response.status, isSuccess ? "good" : "bad"), took),
    block(isSuccess ? "The reply" : "The agent's error", readable(text)),
  ];
}

function readable(text) {
  try {
    return format.json(parse(text));
  } catch {
    return text.includes("\ufffd") ? "(not text)" : text || "(empty)";
  }
}
