// Reads a JSON Schema, as far as a person who writes a payload needs it. The sidecar does the checking.

// References may form a cycle, or multiply at each level.
const MAX_VISITS = 2000;
const MAX_DEPTH = 12;
const FORMATS = new Map([
  ["date", "2030-01-31"],
  ["date-time", "2030-01-31T12:00:00Z"],
  ["time", "12:00:00Z"],
  ["email", "name@example.com"],
  ["uri", "https://example.com/"],
  ["uuid", "00000000-0000-4000-8000-000000000000"],
]);

const list = (value) => (Array.isArray(value) ? value : []);

/** The schema with what it refers to and its `allOf` merged in, and the first of its choices that is not null. */
function flatten(schema, walk, depth = 0) {
  if (typeof schema !== "object" || !schema || depth > MAX_DEPTH || ++walk.visits > MAX_VISITS) return {};
  const choice = list(schema.oneOf ?? schema.anyOf).find((one) => one?.type !== "null");
  const parts = [target(schema.$ref, walk.root), ...list(schema.allOf), choice].filter(Boolean);
  const all = [...parts.map((part) => flatten(part, walk, depth + 1)), schema];
  return {
    ...Object.fromEntries(all.flatMap(Object.entries)),
    properties: Object.fromEntries(all.flatMap((one) => Object.entries(one.properties ?? {}))),
    required: [...new Set(all.flatMap((one) => list(one.required)))],
  };
}

function target(reference, root) {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return null;
  const names = reference.split("/").slice(1);
  return names.reduce((schema, name) => schema?.[name.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

function typeOf({ type, properties, items }) {
  const implied = Object.keys(properties ?? {}).length > 0 ? "object" : items && "array";
  return [type].flat().find((one) => typeof one === "string" && one !== "null") ?? implied;
}

/** A payload to start from: the required fields, with the values that the schema suggests. */
export function example(root) {
  const walk = { root, visits: 0 };
  function value(given, depth) {
    const schema = flatten(given, walk, depth);
    const suggested = [schema.const, list(schema.examples)[0], schema.example, schema.default, list(schema.enum)[0]];
    return suggested.find((one) => one !== undefined && one !== null) ?? blank(schema, depth + 1);
  }
  function blank(schema, depth) {
    switch (typeOf(schema)) {
      case "object":
        return Object.fromEntries(schema.required.map((name) => [name, value(schema.properties[name], depth)]));
      case "array":
        return schema.minItems > 0 ? [value(schema.items, depth)] : [];
      case "string":
        return FORMATS.get(schema.format) ?? "";
      case "integer":
      case "number":
        return schema.minimum ?? (typeof schema.exclusiveMinimum === "number" ? schema.exclusiveMinimum + 1 : 0);
      case "boolean":
        return false;
      default:
        return null;
    }
  }
  return value(root, 0) ?? {};
}

/** The payload's own fields, the required ones first. */
export function fields(root) {
  const { properties = {}, required = [] } = flatten(root, { root, visits: 0 });
  const all = Object.entries(properties).map(([name, given]) => {
    const schema = flatten(given, { root, visits: 0 });
    const description = typeof schema.description === "string" ? schema.description : null;
    return { name, type: typeOf(schema), isRequired: required.includes(name), description, choices: list(schema.enum) };
  });
  return all.sort((one, other) => other.isRequired - one.isRequired);
}
