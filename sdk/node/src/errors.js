// One error type for each class of failure.

/** @import * as Declared from "../index.d.ts" */

/** @implements {Declared.CallError} */
export class CallError extends Error {
  /** @type {number | undefined} */
  status;
  /** @type {"no" | "maybe"} */
  delivered = "maybe";
  /** @type {any} */
  payload;

  /** @param {string} code @param {string} [detail] @param {number} [retryAfter] */
  constructor(code, detail = "", retryAfter) {
    super(detail ? `${code}: ${detail}` : code);
    this.code = code;
    this.detail = detail;
    this.retryAfter = retryAfter;
  }
}

export class BusinessError extends CallError {
  name = "BusinessError";
}

export class RetryableError extends CallError {
  name = "RetryableError";
}

export class SystemError extends CallError {
  name = "SystemError";
}

/** @param {any} problem @param {number} [retryAfter] */
export function fromSidecar(problem, retryAfter) {
  const { class: name, code, detail, status, delivered } = problem;
  const Kind = name === "business" ? BusinessError : name === "retryable" ? RetryableError : SystemError;
  return Object.assign(new Kind(code, detail, retryAfter), { status, delivered, payload: { error: problem } });
}

/**
 * The class goes by the status alone, as the payload may be another call's error.
 * @param {number} status @param {any} payload @param {number} [retryAfter]
 */
export function fromAgent(status, payload, retryAfter) {
  const Kind = [408, 429, 503].includes(status) ? RetryableError : status >= 500 ? SystemError : BusinessError;
  const text = (/** @type {unknown} */ value) => (typeof value === "string" ? value : undefined);
  const problem = payload?.error;
  const error = new Kind(text(problem?.code) ?? "agent_error", text(problem?.detail ?? problem), retryAfter);
  return Object.assign(error, { status, payload });
}
