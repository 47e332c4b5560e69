// A job's epochs, kept in step with the service at the cost of one small request.

import { list } from "./api.js";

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

/** A script can print a metric long after its epoch's loss, and nothing in the job shows that. */
export const stampOf = ({ status, attempt, losses, spec }) =>
  JSON.stringify([status, attempt, losses.at(-1), spec.script && status === "running" && Date.now()]);

const valueOf = (epoch, name) =>
  [epoch.metrics, epoch].find((part) => Object.hasOwn(part, name))?.[name] ?? null;

export function metricNames(epochs) {
  const names = new Set();
  for (const { metrics } of epochs) for (const name in metrics) names.add(name);
  return [...names];
}

/** The points of one measure, for a chart. */
export const curveOf = (epochs, name) => ({
  x: epochs.map(({ epoch }) => epoch),
  y: epochs.map((epoch) => valueOf(epoch, name)),
});
