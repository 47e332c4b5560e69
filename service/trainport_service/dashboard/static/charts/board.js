// A grid of line charts that grows as jobs report new measures.

import { fill, h, patch } from "../dom.js";
import { bestOf, curveOf, metricNames } from "../history.js";
import { segments } from "../widgets.js";
import { colorOf } from "./frame.js";
import { LineChart } from "./lines.js";

const MAX_METRICS = 24;
const UNITS = [["step", "By step"], ["epoch", "By epoch"]];
// Only an epoch has these.
const SPEEDS = ["tokens_per_second", "samples_per_second"];
const TITLES = new Map([
  ["loss", "Training loss"],
  ["val_loss", "Validation loss"],
  ["samples_per_second", "Samples a second"],
  ["tokens_per_second", "Tokens a second"],
  ["lr", "Learning rate"],
  ["grad_norm", "Gradient norm"],
]);

const titleOf = (name) => TITLES.get(name) ?? name;

const hasValue = ({ y }) => y.some((value) => value !== null);

const recordsOf = (run, unit) => (unit === "step" ? run.steps : run.epochs);

/** A run has its `epochs`, and perhaps the points of its `steps`. */
export class Board {
  #units = h("div.actions.units");
  #grid = h("div.board");
  element = h("div.stack", this.#units, this.#grid);
  #charts = new Map();
  #shown = [];

  /** The first chart is twice as wide as the others, unless `isEven`. */
  constructor(page, { isEven = false } = {}) {
    this.page = page;
    this.#grid.classList.toggle("even", isEven);
  }

  /** One job: both losses in one chart, with the best weights marked. */
  showJob(job, run) {
    const best = bestOf(job);
    const unit = this.#chooseUnit([run], () => this.showJob(job, run));
    if (this.#isShown([unit, run.epochs, run.steps, job.status, best?.place])) return;
    const seriesOf = (name, label = name, by = unit) => ({
      label,
      color: colorOf(name.startsWith("val_") ? 1 : 0),
      ...curveOf(recordsOf(run, by), name, by),
    });
    const [training, validation] = [seriesOf("loss", "training"), seriesOf("val_loss", "validation")];
    const losses = hasValue(validation) ? [training, validation].filter(hasValue) : [training];
    // Many scripts print no loss, and an empty chart would only push their log out of sight.
    this.element.hidden = Boolean(job.spec.script) && !run.epochs.length && !run.steps.length;
    const mark = best?.[unit] && { x: best[unit], label: "best" };
    const placeholder = job.finished_at ? "It reported no loss." : undefined;
    const charts = [{ title: "Loss", series: losses, unit, mark, placeholder, hasLegend: true }];
    for (const name of [...metricNames(recordsOf(run, unit)).slice(0, MAX_METRICS), "lr", "grad_norm", ...SPEEDS]) {
      const by = SPEEDS.includes(name) ? "epoch" : unit;
      const curve = seriesOf(name, name, by);
      if (!isDull(name, curve)) charts.push({ title: titleOf(name), series: [curve], unit: by });
    }
    this.#show(charts);
  }

  /** Several runs, each with a `label` and a `color`: a chart for each of `names`, or for all measures. */
  showRuns(runs, names) {
    const unit = this.#chooseUnit(runs, () => this.showRuns(runs, names));
    if (this.#isShown([unit, ...runs.flatMap(Object.values)])) return;
    const metrics = new Set(runs.flatMap((run) => metricNames(recordsOf(run, unit))));
    const all = names ?? ["loss", "val_loss", ...[...metrics].slice(0, MAX_METRICS), "grad_norm", ...SPEEDS];
    const charts = all.map((name) => {
      const by = SPEEDS.includes(name) ? "epoch" : unit;
      const series = runs.map((run) => ({ ...run, ...curveOf(recordsOf(run, by), name, by) }));
      return { title: titleOf(name), series, unit: by };
    });
    this.#show(charts.filter(({ series }, index) => index === 0 || series.some(hasValue)));
  }

  /** The reader's choice, or else the finer curve, unless that would leave out a run. */
  #chooseUnit(runs, redraw) {
    const total = (records) => runs.reduce((sum, run) => sum + (run[records]?.length ?? 0), 0);
    const hasBoth = total("steps") > 0 && total("epochs") > 0;
    const isFiner = total("steps") > total("epochs") && runs.every(({ steps, epochs }) => steps.length || !epochs.length);
    const asked = hasBoth && UNITS.find(([unit]) => unit === this.page.query.get("by"));
    const unit = asked ? asked[0] : isFiner ? "step" : "epoch";
    const choose = (choice) => {
      this.page.remember("by", choice);
      redraw();
    };
    patch(this.#units, hasBoth && segments("Curves", UNITS, unit, choose));
    return unit;
  }

  #isShown(parts) {
    const before = this.#shown;
    this.#shown = parts;
    return isSameList(parts, before);
  }

  #show(charts) {
    for (const { title } of charts) {
      if (!this.#charts.has(title)) this.#charts.set(title, new LineChart(this.page, title));
    }
    const elements = [...new Set(charts.map(({ title }) => this.#charts.get(title).element))];
    if (!isSameList(elements, this.#grid.children)) fill(this.#grid, elements);
    for (const { title, series, ...options } of charts) this.#charts.get(title).show(series, options);
  }
}

const isSameList = (a, b) => a.length === b.length && a.every((item, index) => item === b[index]);

/** A constant rate is in the spec already, one speed is in the summary, and a script may tell neither. */
function isDull(name, { y }) {
  if (name === "lr") return y.every((value) => value === y[0]);
  if (SPEEDS.includes(name)) return y.filter(Boolean).length < 2;
  return name === "grad_norm" && !hasValue({ y });
}
