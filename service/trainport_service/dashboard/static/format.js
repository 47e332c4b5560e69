// Numbers, times and parts of a job, as people read them.

export const NOTHING = "–";
const JSON_WIDTH = 56;

export const count = (value) => (value == null ? NOTHING : Math.round(value).toLocaleString("en"));

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export const percent = (share) => (share == null ? NOTHING : `${Math.round(share * 100)}%`);

/** Four significant digits, with trailing zeros, so that a column of them lines up. */
export function measure(value) {
  if (value == null) return NOTHING;
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size < 1e-3 || size >= 1e9) return value.toExponential(2).replace("e+", "e");
  return size >= 1000 ? count(value) : value.toPrecision(4);
}

/** A value of a spec's field. */
export function setting(value, digits = 3) {
  if (typeof value === "string") return value;
  if (typeof value !== "number" || Number.isInteger(value)) return JSON.stringify(value) ?? NOTHING;
  return String(Number(value.toPrecision(digits)));
}

export function bytes(size) {
  if (size == null) return NOTHING;
  const power = Math.min(4, Math.floor(Math.log10(size || 1) / 3));
  const amount = size / 1000 ** power;
  return `${amount.toFixed(power && amount < 100 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** A GPU's memory, in the unit that nvidia-smi has. */
export const gibibytes = (size) => `${(size / 2 ** 30).toFixed(1)} GiB`;

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  if (seconds < 9.95) return `${Math.max(0, seconds).toFixed(1)} s`;
  const whole = Math.round(seconds);
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(whole / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

export const secondsBetween = (start, end) =>
  ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000;

export const timeLeft = ({ status, progress: { eta_seconds } }) =>
  status === "running" && eta_seconds != null && `${duration(eta_seconds)} left`;

export function ago(time) {
  const minutes = Math.floor(secondsBetween(time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** An id begins with its time, so its end is what tells it from its neighbours. */
export const shortId = (id) => `${id.split("_")[0]}_…${id.slice(-6)}`;

export const nameOf = (resource) => resource.name ?? shortId(resource.id);

/** For jobs that may share a name, as those of one sweep do. */
export const uniqueNameOf = ({ id, name }) => (name ? `${name} …${id.slice(-6)}` : shortId(id));

/** Such as "mlp on penguins.csv". A script has no model, and need not have a dataset. */
export function workOf(spec, datasetNames) {
  const { id, name } = spec.dataset ?? {};
  const data = id ? (datasetNames?.get(id) ?? shortId(id)) : name;
  const model = spec.script ? (spec.script.entrypoint ?? "script") : spec.model?.name;
  return [model, data].filter(Boolean).join(" on ");
}

export function parallelOf({ strategy, devices, world_size }) {
  const width = world_size ?? devices;
  return width === 1 || width == null ? strategy.replace("auto", "single") : `${strategy} × ${width}`;
}

/** JSON in which a list or an object that is short enough has one line. */
export function prettyJson(value, indent = "", used = 0) {
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  const [open, close] = isList ? "[]" : "{}";
  const inner = `${indent}  `;
  const items = Object.entries(value).map(([name, item]) => {
    const key = isList ? "" : `${JSON.stringify(name)}: `;
    return key + prettyJson(item, inner, inner.length + key.length);
  });
  const line = open + items.join(", ") + close;
  if (used + line.length <= JSON_WIDTH && !line.includes("\n")) return line;
  return `${open}\n${inner}${items.join(`,\n${inner}`)}\n${indent}${close}`;
}

/** `{a: {b: 1}}` as `[["a.b", 1]]`. Lists are values. */
export function flatten(object, prefix = "") {
  return Object.entries(object).flatMap(([name, value]) =>
    value?.constructor === Object ? flatten(value, `${prefix}${name}.`) : [[prefix + name, value]],
  );
}
