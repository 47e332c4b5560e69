// JSON that comes back out as it went in.

const WIDTH = 56;

export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

/** JavaScript would turn `1.0` into `1` and round a long integer. To a job's Python, both matter. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value,
  );

/** A list or an object that is short enough has one line. */
export function prettyJson(value, indent = "", used = 0) {
  const isList = Array.isArray(value);
  if (!isList && !isObject(value)) return JSON.stringify(value);
  const [open, close] = isList ? "[]" : "{}";
  const inner = `${indent}  `;
  const items = Object.entries(value).map(([name, item]) => {
    const key = isList ? "" : `${JSON.stringify(name)}: `;
    return key + prettyJson(item, inner, inner.length + key.length);
  });
  const line = open + items.join(", ") + close;
  if (used + line.length <= WIDTH && !line.includes("\n")) return line;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}

/** `{a: {b: 1}}` as `[["a.b", 1]]`. Lists are values. */
export function flatten(object, prefix = "") {
  return Object.entries(object).flatMap(([name, value]) =>
    isObject(value) ? flatten(value, `${prefix}${name}.`) : [[prefix + name, value]],
  );
}
