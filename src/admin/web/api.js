// The admin API. Its paths are relative, so the page also works behind a proxy's prefix.

import { sentence } from "./format.js";

/** The sidecar cannot be reached, as opposed to an error that it gave. */
export class Outage extends Error {
  message = "The sidecar does not answer.";
}

const outage = () => Promise.reject(new Outage());

/** The root of the sidecar that serves this page, which may be relaying for one of its replicas. */
export const HOME = location.origin + location.pathname.replace(/replicas\/[^/]+\/$/, "");

/** The response, whatever its status. */
export function send(path, options) {
  // URLSearchParams writes a space as a plus, which the sidecar takes as it is.
  return fetch(path.replaceAll("+", "%20"), { cache: "no-store", ...options }).catch(outage);
}

/** The response, if it is a success. Otherwise throws an error with the sidecar's `status`, `code` and detail. */
export async function open(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const { status } = response;
  const { code, detail = `the status was ${status}` } = await response.json().catch(() => ({}));
  // Without a code it is from a proxy in front of the sidecar.
  if (!code && status >= 500) return outage();
  throw Object.assign(new Error(sentence(detail)), { status, code });
}

export async function request(path, method = "GET") {
  // A change may take long, and giving up would not undo it.
  const response = await open(path, { method, signal: method === "GET" ? AbortSignal.timeout(30_000) : null });
  return parse(await response.text().catch(outage));
}

export const parse = (text) => JSON.parse(text, keepLargeIntegers);

// A payload's 64-bit ids must not be shown rounded.
function keepLargeIntegers(_, value, context) {
  return Math.abs(typeof value === "number" && value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(context.source) : value;
}

export function segment(id) {
  // A browser resolves these however they are escaped, and `./replay` would replay everything.
  if (id === "." || id === "..") throw new Error(`A browser cannot ask for the id "${id}". Use the command line.`);
  return encodeURIComponent(id);
}

async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let chunk; reader && !(chunk = await reader.read().catch(outage)).done;) yield chunk.value;
  } finally {
    // Cancelling fails if the stream has broken, which the read has already reported.
    reader?.cancel().catch(() => {});
  }
}

/** The start of a response, which ends soon after `length` characters. */
export async function textOf(response, length) {
  let text = "";
  for await (const chunk of chunks(response)) if ((text += chunk).length > length) break;
  return text;
}

/** Each line of a response, as JSON. */
export async function* lines(response) {
  let rest = "";
  for await (const chunk of chunks(response)) {
    const whole = (rest + chunk).split("\n");
    rest = whole.pop();
    yield* whole.filter(Boolean).map((line) => JSON.parse(line));
  }
}
