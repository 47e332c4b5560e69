// A job's epochs, kept in step with the service at the cost of one small request.

import { list } from "./api.js";

export const isActive = ({ status }) => status === "queued" || status === "running";
export const hasEnded = (job) => !isActive(job) && job.status !== "paused";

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
    // A later attempt drops every epoch after its checkpoint. So if our last record is still the
    // service's, to the digit of its timing, those before it are too.
    const last = this.epochs.at(-1);
    const read = async (after) => (await list(this.path, signal, { by: "epoch", after })).data;
    const tail = await read(last ? Math.max(0, last.epoch - 1) : 0);
    if (!last) this.epochs = tail;
    else if (JSON.stringify(tail[0]) !== JSON.stringify(last)) this.epochs = await read(0);
    else if (tail.length > 1) this.epochs = this.epochs.concat(tail.slice(1));
    this.#stamp = stamp;
  }
}

export const stampOf = (job) => JSON.stringify([job.status, job.attempt, job.losses.at(-1)]);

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
