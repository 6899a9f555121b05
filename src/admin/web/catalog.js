// The agents that this one may call, and their skills.

import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { address, badge, card, code, empty, field, link, muted, notice, pages, table, textInput } from "./parts.js";
import { agentPath, skill, traits } from "./skill.js";

const [AGENTS_A_PAGE, SKILLS_A_PAGE, SKILLS_AN_AGENT] = [30, 100, 8];
const MAX_DESCRIPTION = 240;
const TYPING_MS = 150;
// A response has every skill's schema, so it may be large.
const SECONDS = 10;

export function catalog(view) {
  if (view.parameters.has("skill")) return skill(view);
  return view.parameters.has("agent") ? oneAgent(view) : allAgents(view);
}

function allAgents({ root, parameters, signal }) {
  const search = searchForm(parameters, "Search skills", () => view.refresh(), signal);
  const content = html("div", {});
  root.append(card("Catalog", null, search.form, content));

  async function load() {
    const q = search.words();
    return { q, ...(await request(`api/v1/agents${q && `?${new URLSearchParams({ q, limit: SKILLS_A_PAGE })}`}`)) };
  }

  function draw({ q, agents, more, error }) {
    const [shown, links] = search.page(agents, q ? SKILLS_A_PAGE : AGENTS_A_PAGE);
    const sections = shown.map((agent) => {
      const skills = q ? agent.skills : agent.skills.slice(0, SKILLS_AN_AGENT);
      const all = link("catalog", { agent: agent.agent }, `All ${format.counted(agent.skills.length, "skill")}`);
      return agentSection(agent, skills, skills.length < agent.skills.length && all);
    });
    const none = q
      ? empty("No skill matches", "Try fewer or other words.")
      : empty("No agents", "Those that this agent may call appear here.");
    return [
      error && notice("warn", "Some agents may be missing: ", error),
      agents.length ? sections : none,
      more > 0 && html("p", { class: "muted" }, `${format.count(more)} more match less well. More words narrow it.`),
      links,
    ];
  }
  const view = live(content, { load, draw, seconds: SECONDS, signal });
}

function oneAgent({ root, parameters, signal }) {
  const search = searchForm(parameters, "Filter its skills", () => view.redraw(), signal);
  const content = html("div", {});
  root.append(card("Agent", link("catalog", {}, "All agents"), search.form, content));

  function draw(agent) {
    const words = search.words().toLowerCase().split(/\s+/);
    const matching = agent.skills.filter(({ name, description, tags = [] }) => {
      const text = [name, description, ...tags].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    });
    const [shown, links] = search.page(matching, SKILLS_A_PAGE);
    const count = muted(`${format.count(matching.length)} of ${format.counted(agent.skills.length, "skill")}`);
    return [agentSection(agent, shown, count), links];
  }
  const view = live(content, {
    load: () => request(agentPath(parameters.get("agent"))),
    draw,
    seconds: SECONDS,
    signal,
  });
}

/** A field that searches as one types, and the pages of what it finds. Both are kept in the address. */
function searchForm(parameters, label, onChange, signal) {
  const here = new URLSearchParams(parameters);
  let timer;
  function apply() {
    if (signal.aborted) return;
    here.delete("from");
    here.set("q", input.value.trim());
    history.replaceState(null, "", address("catalog", here));
    onChange();
  }
  function oninput() {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_MS);
  }
  const input = textInput({ type: "search", class: "long", value: here.get("q"), oninput });
  const form = html("form", { role: "search", onsubmit: (event) => event.preventDefault() }, field(label, input));

  function page(items, size) {
    const from = Math.max(0, Number(here.get("from")) || 0);
    const to = (from, text) => link("catalog", { ...Object.fromEntries(here), from }, text);
    const links = pages(
      from > 0 && to(Math.max(0, from - size), "Previous page"),
      from + size < items.length && to(from + size, "Next page"),
    );
    return [items.slice(from, from + size), links];
  }
  return { form, page, words: () => here.get("q") ?? "" };
}

function agentSection({ agent, description, speaks, up, error, skills: all }, skills, footer) {
  const columns = [
    ["Skill", ({ name }) => link("catalog", { agent, skill: name }, code(name)), "lead skill"],
    ["Does", (skill) => [opening(skill.description), " ", traits(skill)], "wide"],
  ];
  const state = up ? badge("up") : link("probe", { peer: agent }, badge("down"));
  return html(
    "section",
    { class: "agent", "data-key": agent, "aria-label": format.name(agent) },
    html("h3", {}, link("catalog", { agent }, format.name(agent)), " ", speaks && badge(speaks), " ", state),
    description && html("p", { class: "about" }, opening(description)),
    error && notice("warn", error),
    skills.length > 0 && table(columns, skills, { key: (skill) => skill.name }),
    all.length === 0 && !error && muted("It has no skill that this agent may run."),
    all.length > 0 && footer && html("div", { class: "tools" }, footer),
  );
}

/** The first paragraph of a description, which may be pages long. */
function opening(description) {
  const letters = [...description.trim().split(/\n\s*\n/, 1)[0]];
  return letters.slice(0, MAX_DESCRIPTION).join("") + (letters.length > MAX_DESCRIPTION ? "…" : "");
}
