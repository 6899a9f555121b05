// Figures as people read them.

export const NONE = "–";

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });

export const count = (value) => whole.format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const number = (value) => digits.format(value < 10 ? Number(value.toPrecision(2)) : value);
export const rate = (value) => `${number(value)}/s`;
export const share = (part, all) => (all ? `${number((100 * part) / all)}%` : NONE);
export const time = (when) => clock.format(new Date(when));
export const date = (when) => calendar.format(new Date(when));
export const json = (value) => JSON.stringify(value, null, 2);
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.?]$/.test(text) ? "" : "."}`;

/** An agent without its scheme. A topic keeps its own. */
export const name = (uri) => uri.replace(/^agent:\/\//, "");

export function milliseconds(value) {
  if (value === null || value === undefined) return NONE;
  return value < 1000 ? `${number(value)} ms` : `${number(value / 1000)} s`;
}

export function span(seconds) {
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([size]) => seconds >= 3 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}
