// Sends and handles envelopes through an a2a-sidecar. index.d.ts describes the interface.

/** @import * as Declared from "../index.d.ts" */

import { once } from "node:events";
import http from "node:http";
import { text } from "node:stream/consumers";

import { BusinessError, SystemError, fromAgent, fromSidecar } from "./errors.js";
import { parse, stringify } from "./json.js";
import { MESSAGE_PATH, createServer, currentTrace, traceHeaders } from "./server.js";

export { BusinessError, CallError, RetryableError, SystemError } from "./errors.js";

const TIMEOUT = 30_000;
// Lets the sidecar's own timeout come first, as that knows whether the call was delivered.
const GRACE = 2_000;
// A timer that is set for longer fires at once.
const MAX_TIMEOUT = 2 ** 31 - 1 - GRACE;

/** @typedef {{body?: string, headers?: Declared.Trace}} Request */

/** @implements {Declared.Agent} */
export class Agent {
  #url;
  #connections = new http.Agent({ keepAlive: true });
  /** @type {Map<string, Declared.Handler>} */
  #handlers = new Map();

  constructor(url = process.env.A2A_SIDECAR_URL || "http://127.0.0.1:15001") {
    if (!/^http:\/\//i.test(url)) throw new TypeError(`the sidecar's URL must be http://HOST:PORT, not ${url}`);
    this.#url = new URL(url).origin;
  }

  /** @param {string} action @param {Declared.Handler} handler */
  handle(action, handler) {
    this.#handlers.set(action, handler);
  }

  /** @param {number} port */
  async listen(port) {
    const server = createServer(this.#handlers).listen(port, "127.0.0.1");
    await once(server, "listening");
    return server;
  }

  /**
   * @param {string} target @param {string} action @param {unknown} [payload]
   * @param {Declared.Callback | Declared.RequestOptions} [callback] @param {Declared.RequestOptions} [options]
   * @returns {any}
   */
  sendRequest(target, action, payload, callback, options) {
    const {
      timeout = TIMEOUT,
      header,
      trace,
    } = (typeof callback === "function" ? options : (callback ?? options)) ?? {};
    if (!(timeout > 0 && timeout <= MAX_TIMEOUT)) {
      throw new RangeError(`the timeout must be 1 to ${MAX_TIMEOUT} milliseconds, not ${timeout}`);
    }
    const fields = { ...header, recipient: target, action, timeout_ms: Math.ceil(timeout) };
    const reply = this.#call(toRequest(fields, payload, trace), timeout);
    if (typeof callback !== "function") return reply;
    reply.then((message) => callback(null, message), callback);
  }

  /** @param {string} target @param {string} action @param {unknown} [payload] @param {Declared.Options} [options] */
  async sendMessage(target, action, payload, { header, trace } = {}) {
    return this.#store({ ...header, recipient: target, action }, payload, trace);
  }

  /** @param {string} topic @param {unknown} [event] @param {Declared.Options} [options] */
  async publishEvent(topic, event, { header, trace } = {}) {
    return this.#store({ ...header, recipient: topic.includes("://") ? topic : `topic://${topic}` }, event, trace);
  }

  /** @param {object} header @param {unknown} payload @param {Declared.Trace} [trace] @returns {Promise<string>} */
  async #store(header, payload, trace) {
    const request = toRequest({ ...header, requires_ack: true }, payload, trace);
    const { status, answer } = await this.#exchange(MESSAGE_PATH, TIMEOUT, request);
    return toReply(status, answer).header.correlation_id;
  }

  /** @param {Request} request @param {number} timeout */
  async #call(request, timeout) {
    const deadline = performance.now() + timeout;
    const { status, answer, location, retryAfter } = await this.#exchange(MESSAGE_PATH, timeout, request);
    if (status !== 202 || !location?.startsWith(`${MESSAGE_PATH}s/`)) return toReply(status, answer, retryAfter);
    // The sidecar has stored the request, and keeps its reply for us.
    for (let left; (left = Math.ceil(deadline - performance.now())) > 0;) {
      const { answer } = await this.#exchange(`${location}${location.includes("?") ? "&" : "?"}wait=${left}ms`, left);
      if (answer.state === "completed") return toReply(answer.reply_status ?? 200, answer.reply ?? {});
      if (answer.state === "dead" && answer.error) throw fromSidecar(answer.error);
      if (["dead", "cancelled"].includes(answer.state)) throw new BusinessError(answer.state, `see ${location}`);
    }
    throw new SystemError("timeout", `there is no reply yet, and the sidecar goes on trying; see ${location}`);
  }

  /** @param {string} path @param {number} timeout @param {Request} [request] */
  async #exchange(path, timeout, { body, headers } = {}) {
    const signal = AbortSignal.timeout(Math.ceil(timeout) + GRACE);
    const options = { path, method: body ? "POST" : "GET", agent: this.#connections, signal };
    /** @type {http.IncomingMessage} */
    let response;
    let content, answer;
    try {
      response = await new Promise((resolve, reject) => {
        const request = http.request(this.#url, { ...options, headers }, resolve);
        request.setHeader("Content-Type", "application/json").on("error", reject).end(body);
      });
      content = await text(response);
    } catch (/** @type {any} */ cause) {
      const code = signal.aborted ? "timeout" : "sidecar_unreachable";
      const delivered = body && cause.code === "ECONNREFUSED" ? "no" : "maybe";
      throw Object.assign(new SystemError(code, `the sidecar at ${this.#url}: ${cause.message}`), { cause, delivered });
    }
    const { location, "retry-after": seconds = "", "sidecar-error": code } = response.headers;
    try {
      answer = parse(content);
      if (!code && !answer[body ? "header" : "state"]) throw new TypeError("it is no sidecar's");
    } catch (cause) {
      throw new SystemError("invalid_reply", `the answer from ${this.#url} cannot be read: ${cause}`);
    }
    const retryAfter = /^\d{1,9}$/.test(seconds) ? Number(seconds) : undefined;
    if (code) throw fromSidecar(answer.payload?.error ?? answer, retryAfter);
    return { status: Number(response.statusCode), answer, location, retryAfter };
  }
}

/** @param {object} header @param {unknown} payload @param {Declared.Trace} [trace] @returns {Request} */
function toRequest(header, payload = null, trace = currentTrace.getStore() ?? {}) {
  return { body: stringify({ header, payload, trace: { trace_id: trace.trace_id } }), headers: traceHeaders(trace) };
}

/** @param {number} status @param {any} document @param {number} [retryAfter] @returns {Declared.Message} */
function toReply(status, { header = {}, payload = null }, retryAfter) {
  if (status >= 400 || header.status === "error") throw fromAgent(status, payload, retryAfter);
  return { header, payload, trace: {} };
}
