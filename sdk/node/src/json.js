// JSON whose large integers are bigints. They pass the built-in parser and writer as marked strings.

import { randomUUID } from "node:crypto";

/** @param {string} text */
export function parse(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const mark = randomUUID();
  let isInString = false;
  const marked = text.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') isInString = !isInString;
    const isLarge = !isInString && /^-?[1-9]\d{15,}$/.test(token) && !Number.isSafeInteger(Number(token));
    return isLarge ? `"${mark}${token}"` : token;
  });
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** @param {object} document */
export function stringify(document) {
  let mark = "";
  const text = JSON.stringify(document, (_, value) => {
    if (typeof value === "number" && !Number.isFinite(value)) throw new RangeError(`JSON has no ${value}`);
    return typeof value === "bigint" ? `${(mark ||= randomUUID())}${value}` : value;
  });
  return mark ? text.replace(new RegExp(`"${mark}(-?\\d+)"`, "g"), "$1") : text;
}
