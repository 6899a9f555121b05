// Why a recipient's instance is down: how far a probe of each gets.

import { request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, card, cause, link, table } from "./parts.js";

const INSTANCE = [
  ["Instance", ({ agent, address }) => `${format.name(agent)} at ${address}`, "lead"],
  ["Breaker", ({ breaker }) => badge(breaker), "figure"],
  ["Probe", ({ failed, error }) => (failed ? [`Fails at: ${failed} `, cause(error)] : badge("passes", "good")), "wide"],
];

export function probe({ root, parameters, signal }) {
  const peer = parameters.get("peer") ?? "";
  const content = html("div", {});
  root.append(card(`Instances of ${format.name(peer)}`, link("failures", { peer }, "Its failed calls"), content));
  const draw = ({ error, instances = [] }) => [
    error && html("p", { class: "about" }, cause(error)),
    instances.length > 0 && table(INSTANCE, instances, { key: (instance) => instance.address }),
  ];
  live(content, { load: () => request(`probe?${new URLSearchParams({ uri: peer })}`), draw, seconds: 5, signal });
}
