// The pages of other sidecars.

import { HOME, request } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { code, muted } from "./parts.js";

const MAX_LISTED = 4;

/** The sidecars of an agent, by default of this one. */
export async function replicasOf(agent) {
  return (await request(agent ? `replicas?${new URLSearchParams({ agent })}` : "replicas")).replicas;
}

/** The address of a view on a replica's page, or `null` if the browser cannot reach that. */
export function pageOf({ page, is_self }, hash) {
  if (is_self) return hash;
  if (!page) return null;
  const url = new URL(page, HOME);
  // A sidecar lets only links from its own site open its page, and `localhost` is another site than 127.0.0.1.
  url.hostname = location.hostname;
  url.hash = hash;
  return url.protocol.startsWith("http") ? url.href : null;
}

/** Links to a view on the page of each sidecar of `agent`, or else the command that shows the same. */
export function pageLinks(agent, replicas, hash) {
  const name = format.name(agent);
  const reachable = replicas.filter((replica) => pageOf(replica, hash));
  if (reachable.length === 0) {
    const where = replicas.length > 0 && ` at ${replicas.map((replica) => replica.address).join(", ")}`;
    return muted(
      `The page of ${name} cannot be reached from here. Run `,
      code("a2a-sidecar status"),
      " beside its sidecar",
      where,
      ".",
    );
  }
  return reachable
    .sort((one, other) => other.is_self - one.is_self)
    .map((replica, index) => {
      const place = replica.is_self ? "here" : `at ${reachable.length > 1 ? replica.address : name}`;
      const attributes = { href: pageOf(replica, hash), "data-key": replica.address };
      return [index > 0 && " · ", html("a", attributes, index === 0 && "Causes ", place)];
    });
}

/** Says that this is one of several replicas, and leads to the same view of the others. */
export function switcher(replicas) {
  if (replicas.length < 2) return null;
  const options = replicas.map((replica) => {
    const text = [format.name(replica.agent), " at ", replica.address];
    const href = pageOf(replica, location.hash || "#overview");
    return href
      ? html("a", { href, "aria-current": String(replica.is_self), "data-key": replica.address }, text)
      : muted(text);
  });
  const words = `This page shows one of ${replicas.length} replicas`;
  return replicas.length > MAX_LISTED
    ? html("details", {}, html("summary", {}, words), html("div", { class: "choices" }, options))
    : html("div", { class: "choices" }, muted(words, ":"), options);
}
