// How good a job's model is: on its validation rows, or on another upload.

import { call, get, list } from "../api.js";
import { histogram, predictedAgainstActual } from "../charts/residuals.js";
import { fill, h } from "../dom.js";
import { count, measure, nameOf, NOTHING, percent, plural, uniqueNames } from "../format.js";
import { field, select } from "../forms/fields.js";
import { poll } from "../live.js";
import { card, dotted, figures, heading, jobLink, notice, table, warnings } from "../widgets.js";

const CLASSES_SHOWN = 50;
const DATASETS_OFFERED = 200;

export function reportPage(page) {
  const path = `jobs/${page.id}`;
  const shown = h("div.stack");
  let latest;

  async function show(dataset) {
    const own = (latest = Symbol());
    fill(shown, h("p.muted", { role: "status" }, dataset ? "A worker is scoring the rows." : "Loading."));
    try {
      const { signal } = page;
      const report = await (dataset ? call("POST", `${path}/evaluate`, { body: { dataset }, signal }) : get(`${path}/report`, signal));
      if (own === latest) fill(shown, parts(page, report));
    } catch (error) {
      if (own === latest) fill(shown, notice(error.code === "no_report" ? "info" : "error", null, error.message));
    }
  }

  poll(page, async () => {
    const [job, datasets] = await Promise.all([get(path, page.signal), list("datasets", page.signal, { most: DATASETS_OFFERED })]);
    const names = uniqueNames(datasets.data.filter(({ status }) => status === "ready"));
    const choice = select("dataset", [["", "The validation rows"], ...names]);
    const onsubmit = (event) => {
      event.preventDefault();
      show(choice.value);
    };
    const title = `Report on ${nameOf(job)}`;
    page.title(title);
    const form = h("form.evaluate", { onsubmit }, field("Rows to score", choice), h("button", "Evaluate"));
    fill(page.root, heading(title, jobLink(job.id, "The job"), form), shown);
    show();
    return null;
  });
}

function parts(page, report) {
  const { baseline, classes, confusion, residuals, worst } = report;
  const beside = (name) => baseline && name in baseline.metrics && `baseline ${measure(baseline.metrics[name])}`;
  const constant = baseline?.prediction != null && `: ${cell(baseline.prediction)}`;
  return [
    warnings(report.warnings),
    figures(
      [report.task === "ranking" ? "Users" : "Rows", count(report.rows), report.epoch != null && `weights of epoch ${count(report.epoch)}`],
      ...Object.entries(report.metrics).map(([name, value]) => [name, measure(value), beside(name)]),
      residuals && ["R²", measure(residuals.r2), `mean residual ${measure(residuals.mean)}`],
      report.loss != null && ["val_loss", measure(report.loss)],
    ),
    baseline && h("p.muted", `The baseline is ${baseline.description}`, constant, "."),
    classes.length > 0 && h("div.sides.report", classesCard(classes), confusion && confusionCard(confusion)),
    residuals && h("div.board.even.report", predictedAgainstActual(page, residuals), histogram(page, residuals)),
    worst.length > 0 && card("Worst rows", worst.some(({ picture }) => picture) ? gallery(worst) : worstTable(worst)),
  ];
}

function cell(value) {
  if (Array.isArray(value)) return value.join(", ") || "no label";
  return typeof value === "number" && !Number.isInteger(value) ? measure(value) : String(value ?? NOTHING);
}

function classesCard(classes) {
  const isCut = classes.length > CLASSES_SHOWN;
  const rows = isCut ? classes.toSorted((one, other) => (one.f1 ?? 2) - (other.f1 ?? 2) || other.support - one.support) : classes;
  const columns = [
    ["Class", ({ label }) => String(label), "lead"],
    ["Precision", ({ precision }) => percent(precision), "number"],
    ["Recall", ({ recall }) => percent(recall), "number"],
    ["F1", ({ f1 }) => percent(f1), "number"],
    ["Rows", ({ support }) => count(support), "number"],
  ];
  const more = isCut && h("footer", h("small", `The ${CLASSES_SHOWN} weakest of ${count(classes.length)} classes.`));
  return card("Classes", [table(columns, rows.slice(0, CLASSES_SHOWN)), more]);
}

function confusionCard({ labels, matrix, has_others }) {
  const names = [...labels.map(String), ...(has_others ? ["(all others)"] : [])];
  const line = (counts, actual) => {
    const total = counts.reduce((sum, rows) => sum + rows);
    const square = (rows, predicted) => {
      const title = `${plural(rows, "row")} of ${names[actual]} taken for ${names[predicted]}`;
      const tone = actual !== predicted ? "bad" : actual < labels.length ? "good" : "muted";
      const style = rows > 0 && `background: color-mix(in srgb, var(--${tone}) ${8 + 42 * Math.sqrt(rows / total)}%, transparent)`;
      return h("td", { title, style, class: rows === 0 && "muted" }, count(rows));
    };
    return h("tr", h("th", { scope: "row", title: names[actual] }, names[actual]), counts.map(square));
  };
  const head = h("tr", h("td"), names.map((name) => h("th", { scope: "col", title: name }, h("span", name))));
  return card("Confusion", [
    h("div.scroll.padded", { tabindex: 0 }, h("table.confusion", h("thead", head), h("tbody", matrix.map(line)))),
    h("footer", h("small", "A row for each actual class, and a column for each predicted one.")),
  ]);
}

const predictionOf = ({ prediction, probability }) => dotted(cell(prediction), probability != null && percent(probability));

function worstTable(rows) {
  const hasTargets = rows.some(({ actual }) => actual != null);
  const values = (row) => Object.entries(row.values).map(([name, value]) => [h("span.muted", `${name} `), String(value ?? NOTHING)]);
  const columns = [
    rows.some(({ row }) => row) && ["Row", ({ row }) => count(row), "number"],
    ["Error", ({ error }) => measure(error), "number"],
    hasTargets && ["Actual", ({ actual }) => cell(actual), "lead"],
    hasTargets && ["Predicted", predictionOf, "lead"],
    ["Values", (row) => h("small", dotted(...values(row))), "values"],
  ];
  return table(columns, rows);
}

function gallery(rows) {
  const figure = (row) => {
    const name = row.file ?? `Row ${count(row.row)}`;
    const caption = [h("div", h("span.muted", "is "), cell(row.actual)), h("div", h("span.muted", "got "), predictionOf(row)), h("small.muted", name)];
    return h("figure", h("img", { src: row.picture, alt: name }), h("figcaption", caption));
  };
  return h("div.gallery.padded", rows.map(figure));
}
