// Numbers, times and parts of a job, as people read them.

export const NOTHING = "–";

export const count = (value) => (value == null ? NOTHING : Math.round(value).toLocaleString("en"));

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** Only none is 0%, and only all is 100%. */
export function percent(share) {
  if (share == null) return NOTHING;
  if (share > 0 && share < 0.005) return "<1%";
  return share >= 0.995 && share < 1 ? ">99%" : `${Math.round(share * 100)}%`;
}

/** Four significant digits, so that a column lines up; more where those would make a perfect 1. */
export function measure(value) {
  if (value == null) return NOTHING;
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size < 1e-3 || size >= 1e9) return value.toExponential(2).replace("e+", "e");
  if (size >= 0.99995 && size < 1) return value.toFixed(Math.ceil(-Math.log10(1 - size)) + 1);
  return size >= 1000 ? count(value) : value.toPrecision(4);
}

/** A value of a spec's field, never rounded: a momentum of 0.9999 is not one of 1. */
export const setting = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? NOTHING));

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

const hasName = ({ name }) => /[^\s\p{Default_Ignorable_Code_Point}]/u.test(name ?? "");

export const nameOf = (resource) => (hasName(resource) ? resource.name : shortId(resource.id));

/** For one that may share its name, as the jobs of a sweep do. */
export const uniqueNameOf = (resource) => (hasName(resource) ? `${resource.name} …${resource.id.slice(-6)}` : shortId(resource.id));

/** The names by id, with the end of the id where two would look alike. */
export function uniqueNames(resources) {
  const lookOf = (resource) => nameOf(resource).normalize().trim().replace(/\s+/g, " ");
  const alike = Map.groupBy(resources, lookOf);
  return new Map(resources.map((each) => [each.id, (alike.get(lookOf(each)).length > 1 ? uniqueNameOf : nameOf)(each)]));
}

export const isLanguageTask = (task) => task === "generation" || task === "preference";

/** Such as "mlp on penguins.csv". A script has no model, and need not have a dataset. */
export function workOf(spec, datasetNames) {
  const { id, name } = spec.dataset ?? {};
  const data = id ? (datasetNames?.get(id) ?? shortId(id)) : name;
  const model = spec.script ? (spec.script.entrypoint ?? "script") : (spec.model?.repo?.split("/").at(-1) ?? spec.model?.name);
  return [model, data].filter(Boolean).join(" on ");
}

export function parallelOf({ strategy, sharded, devices, world_size }) {
  const [name, width] = [sharded ? "fsdp" : strategy, world_size ?? devices];
  return width === 1 || width == null ? name.replace("auto", "single") : `${name} × ${width}`;
}
