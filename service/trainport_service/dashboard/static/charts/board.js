// A grid of line charts that grows as jobs report new measures.

import { h } from "../dom.js";
import { curveOf, metricNames } from "../history.js";
import { colorOf } from "./frame.js";
import { LineChart } from "./lines.js";

const MAX_METRICS = 24;
const TITLES = new Map([
  ["loss", "Training loss"],
  ["val_loss", "Validation loss"],
  ["samples_per_second", "Samples a second"],
  ["lr", "Learning rate"],
]);

const titleOf = (name) => TITLES.get(name) ?? name;

const hasValue = ({ y }) => y.some((value) => value !== null);

export class Board {
  element = h("div.board");
  #charts = new Map();
  #shown = [];

  /** The first chart is twice as wide as the others, unless `isEven`. */
  constructor(page, { isEven = false } = {}) {
    this.page = page;
    this.element.classList.toggle("even", isEven);
  }

  /** One job: both losses in one chart, with the best epoch marked. */
  showJob(job, epochs) {
    if (this.#isShown([epochs, job.status, job.best?.epoch])) return;
    const series = (name, label, index) => ({ label, color: colorOf(index), ...curveOf(epochs, name) });
    const validation = series("val_loss", "validation", 1);
    const training = series("loss", "training", 0);
    const losses = hasValue(validation) ? [training, validation].filter(hasValue) : [training];
    // Many scripts name no epoch, and an empty chart would only push their log out of sight.
    this.element.hidden = Boolean(job.spec.script) && !epochs.length;
    const mark = job.best && { x: job.best.epoch, label: "best" };
    const placeholder = job.finished_at ? "It reported no epoch." : undefined;
    this.#chart("Loss", { legend: true }).show(losses, { mark, placeholder });
    for (const name of [...metricNames(epochs).slice(0, MAX_METRICS), "samples_per_second", "lr"]) {
      const curve = series(name, name, name.startsWith("val_") ? 1 : 0);
      // A constant rate is in the spec already, and a script may report neither rate nor speed.
      const isDull = name === "lr" ? curve.y.every((value) => value === curve.y[0]) : TITLES.has(name) && !curve.y.some(Boolean);
      if (!isDull || this.#charts.has(titleOf(name))) this.#chart(titleOf(name)).show([curve]);
    }
  }

  /** Several jobs, each `{label, color, epochs}`: a chart for each of `names`, or for all measures. */
  showRuns(runs, names) {
    if (this.#isShown(runs.flatMap(Object.values))) return;
    const metrics = new Set(runs.flatMap(({ epochs }) => metricNames(epochs)));
    const all = names ?? ["loss", "val_loss", ...[...metrics].slice(0, MAX_METRICS), "samples_per_second"];
    for (const name of all) {
      const series = runs.map(({ epochs, ...run }) => ({ ...run, ...curveOf(epochs, name) }));
      const title = titleOf(name);
      if (name === all[0] || this.#charts.has(title) || series.some(hasValue)) this.#chart(title).show(series);
    }
  }

  #isShown(parts) {
    const before = this.#shown;
    this.#shown = parts;
    return parts.length === before.length && parts.every((part, index) => part === before[index]);
  }

  #chart(title, options) {
    if (!this.#charts.has(title)) {
      this.#charts.set(title, new LineChart(this.page, title, options));
      this.element.append(this.#charts.get(title).element);
    }
    return this.#charts.get(title);
  }
}
