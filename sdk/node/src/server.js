// The HTTP server that the sidecar delivers to.

/** @import { Handler, Message, Trace } from "../index.d.ts" */

import { AsyncLocalStorage } from "node:async_hooks";
import http from "node:http";
import { text } from "node:stream/consumers";

import { BusinessError, CallError, RetryableError, SystemError } from "./errors.js";
import { parse, stringify } from "./json.js";

export const MESSAGE_PATH = "/api/v1/message";

/** That of the message which is being handled. @type {AsyncLocalStorage<Trace>} */
export const currentTrace = new AsyncLocalStorage();

/** @param {Record<string, unknown>} from @returns {Trace} */
export function traceHeaders(from) {
  const names = ["traceparent", "tracestate", "baggage"].filter((name) => from[name]);
  return Object.fromEntries(names.map((name) => [name, String(from[name])]));
}

/** @param {Map<string, Handler>} handlers */
export function createServer(handlers) {
  return http.createServer(async (request, response) => {
    response.setHeader("Content-Type", "application/json");
    try {
      const message = await read(request);
      const handler = handlers.get(message.header.action);
      if (!handler) {
        throw new BusinessError("unknown_action", `there is no handler for ${JSON.stringify(message.header.action)}`);
      }
      const payload = (await currentTrace.run(message.trace, handler, message)) ?? null;
      // Never bare, or a payload that looks like an envelope would be taken apart.
      response.end(stringify({ header: { status: "success" }, payload }));
    } catch (cause) {
      if (cause instanceof CallError) return refuse(response, cause);
      console.error("a handler failed:", cause);
      refuse(response, new SystemError("handler_failed", "the recipient's log has the cause"));
    }
  });
}

/** @param {http.IncomingMessage} request @returns {Promise<Message>} */
async function read(request) {
  // A web page cannot send this type to another origin unasked.
  if (request.url !== MESSAGE_PATH || !request.headers["content-type"]?.startsWith("application/json")) {
    throw new BusinessError("invalid_request", "this agent takes envelopes; set `app.speaks: envelope`");
  }
  try {
    const { header, payload = null, trace: ids } = parse(await text(request));
    if (!(header instanceof Object)) throw new TypeError("it has no header");
    const trace = traceHeaders(request.headers);
    if (ids?.trace_id) trace.trace_id = ids.trace_id;
    return { header, payload, trace };
  } catch (cause) {
    throw new BusinessError("invalid_envelope", `the envelope cannot be read: ${cause}`);
  }
}

/** @param {http.ServerResponse} response @param {CallError} error */
function refuse(response, error) {
  // 429, as a 503 would count toward the caller's breaker.
  response.statusCode = error instanceof BusinessError ? 400 : error instanceof RetryableError ? 429 : 500;
  if (error.retryAfter) response.setHeader("Retry-After", Math.ceil(error.retryAfter));
  const payload = { error: { code: String(error.code), detail: String(error.detail) } };
  response.end(stringify({ header: { status: "error" }, payload }));
}
