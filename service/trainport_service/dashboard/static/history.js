// A job's epochs and steps, each kept up to date at the cost of one small request.

import { get, list } from "./api.js";
import { count } from "./format.js";

const MAX_EPOCHS = 1_000_000;
// A longer curve is thinned by the service, which keeps its spikes.
const MAX_POINTS = 2000;

export const isActive = ({ status }) => status === "queued" || status === "running";
export const hasEnded = (job) => !isActive(job) && job.status !== "paused";

const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);

export class History {
  /** In order. It is another array whenever anything in it has changed. */
  epochs = [];
  #stamp;

  constructor(jobId) {
    this.path = `jobs/${jobId}/metrics`;
  }

  /** Asks only if `stamp`, anything that changes when the epochs do, is not the last one. */
  async sync(stamp, signal) {
    if (stamp === this.#stamp) return;
    // A later attempt drops every epoch after its checkpoint. So if a record is still the service's,
    // to the digit of its timing, those before it are too. Not the last: a script may add to that.
    const anchor = this.epochs.at(-2);
    const read = async (after) => (await list(this.path, signal, { by: "epoch", after })).data;
    const tail = await read(anchor ? Math.max(0, anchor.epoch - 1) : 0);
    if (anchor && !isSame(tail[0], anchor)) this.epochs = await read(0);
    else if (!isSame(tail, this.epochs.slice(-2))) this.epochs = this.epochs.slice(0, -2).concat(tail);
    this.#stamp = stamp;
  }
}

export class StepHistory {
  /** In order. It is another array whenever anything in it has changed. */
  points = [];
  #stamp;

  constructor(jobId) {
    this.path = `jobs/${jobId}/steps`;
  }

  /** Asks only if the job has moved on. */
  async sync({ status, attempt, progress, spec }, signal) {
    const stamp = JSON.stringify([status, attempt, progress]);
    if (stamp === this.#stamp) return;
    // A later attempt voids the points after its checkpoint, and the last is the first to go.
    // A script may add to any of its points.
    const last = !spec.script && this.points.at(-1);
    const tail = last && (await get(this.path, signal, { after: last.step - 1, limit: 1000 }));
    const goesOn = tail && isSame(tail.data[0], last) && !tail.has_more && this.points.length < 2 * MAX_POINTS;
    if (!goesOn) this.points = (await get(this.path, signal, { points: MAX_POINTS })).data.map((point) => (spec.script ? { ...point, isOfScript: true } : point));
    else if (tail.data.length > 1) this.points = this.points.concat(tail.data.slice(1));
    this.#stamp = stamp;
  }
}

/** A script can print a metric long after its epoch's loss, and nothing in the job shows that. */
export const stampOf = ({ status, attempt, losses, spec }) =>
  JSON.stringify([status, attempt, losses.at(-1), spec.script && status === "running" && Date.now()]);

/** The training loss with its `place`: of the epoch under way if it has one yet, else of the last. */
export function latestLoss({ losses, progress }) {
  const last = losses.at(-1);
  if (progress.loss != null && (!last || progress.epoch > last.epoch)) return { loss: progress.loss, place: `step ${count(progress.step)}` };
  return last && { loss: last.loss, place: `epoch ${count(last.epoch)}` };
}

/** The validation that chose the best weights, with its `place`. It may lie inside an epoch. */
export function bestOf({ best, best_step, spec }) {
  const found = best_step ?? best;
  const isByStep = best_step && (spec.validate_every_steps || spec.max_steps || spec.script);
  return found && { ...found, place: isByStep ? `step ${count(found.step)}` : `epoch ${count(found.epoch)}` };
}

/** A job that gave only `max_steps` is given as many epochs, which can never end it. */
export const hasEpochLimit = ({ epochs, max_steps }) => !max_steps || epochs !== Math.min(max_steps, MAX_EPOCHS);

const valueOf = (record, name) =>
  [record.metrics, record].find((part) => Object.hasOwn(part, name))?.[name] ?? null;

export function metricNames(records) {
  const names = new Set();
  for (const { metrics } of records) for (const name in metrics) names.add(name);
  return [...names];
}

/** One measure of some epochs or steps, for a chart. `unit` says which they are. */
export function curveOf(records, name, unit) {
  // Most steps are not validated, and that is no gap in the curve.
  // Nor is a step for which a script told only other things.
  const isTold = (point) => (point.isOfScript ? valueOf(point, name) !== null : !name.startsWith("val_") || point.val_loss !== null);
  const kept = unit === "step" ? records.filter(isTold) : records;
  return { x: kept.map((record) => record[unit]), y: kept.map((record) => valueOf(record, name)) };
}
