// One job: how it stands, its curves, and all that it left behind.

import { call, get, list } from "../api.js";
import { mayChange, maySubmit } from "../caller.js";
import { Board } from "../charts/board.js";
import { fill, h, patch } from "../dom.js";
import { bytes, count, duration, isLanguageTask, measure, nameOf, parallelOf, plural, secondsBetween, timeLeft, workOf } from "../format.js";
import { bestOf, hasEnded, hasEpochLimit, History, isActive, latestLoss, stampOf, StepHistory } from "../history.js";
import { poll } from "../live.js";
import { datasetNames, learnNames } from "../names.js";
import {
  action,
  badge,
  card,
  confirmed,
  deleteButton,
  dotted,
  downloadButton,
  figures,
  groupLink,
  heading,
  jobProgress,
  jsonCard,
  notice,
  table,
  textCard,
  warnings,
  when,
} from "../widgets.js";
import { serveButton } from "./endpoints.js";
import { LogCard } from "./logs.js";

const FILES_SHOWN = 200;
const WEIGHTS = "model.safetensors";
const ONNX = "model.onnx";
const MERGED = "huggingface.tar";

export function jobPage(page) {
  const path = `jobs/${page.id}`;
  const [history, steps, board] = [new History(page.id), new StepHistory(page.id), new Board(page)];
  const [top, spec, side] = [h("div.stack"), h("div.stack"), h("div.stack")];
  let logs;

  const refresh = poll(page, async () => {
    const job = await get(path, page.signal);
    const [files] = await Promise.all([
      list(`${path}/artifacts`, page.signal, { by: "name", most: 1000 }),
      history.sync(stampOf(job), page.signal),
      steps.sync(job, page.signal),
      learnNames([job.spec], page.signal),
    ]);
    if (!logs) {
      logs = new LogCard(page);
      fill(page.root, top, board.element, h("div.columns", h("div.stack", logs.element, spec), side));
    }
    page.title(`${nameOf(job)} (${job.status})`);
    patch(top, header(job, files.data, refresh), notices(job), summary(job, history.epochs.at(-1)), warnings(job.warnings));
    patch(spec, specCards(job.spec));
    patch(side, filesCard(job, files, steps.points), job.attempts.length > 0 && attemptsCard(job));
    board.showJob(job, { epochs: history.epochs, steps: steps.points });
    logs.follow(job);
    return isActive(job) ? 0.5 : 5;
  });
}

function header(job, artifacts, refresh) {
  const { id, status, spec } = job;
  const hasModel = !spec.script && artifacts.some(({ name }) => name === WEIGHTS);
  const send = async (verb, body) => {
    await call("POST", `jobs/${id}/${verb}`, { body });
    refresh();
  };
  const cancel = async () => {
    const fate = spec.script ? "Its script is stopped." : "What it has learned is kept, and it can be resumed.";
    if (await confirmed("Cancel this job?", fate, "Cancel job")) await send("cancel");
  };
  const extend = async () => {
    const totals = await askForTotals(spec);
    if (totals) await send("resume", totals);
  };
  const tags = spec.tags.map((tag) => h("a.tag", { href: `#/jobs?${new URLSearchParams({ tag })}` }, tag));
  const group = job.group_id && groupLink(job.group_id);
  return heading(
    [nameOf(job), badge(status)],
    dotted(workOf(spec, datasetNames), job.owner, when(job.created_at), h("code", id), group, tags.length > 0 && tags),
    mayChange(job) && [
      // One key for both, so that the keyboard's focus stays on the button.
      isActive(job) && action("Pause", () => send("pause"), { "data-key": "pause" }),
      !isActive(job) && status !== "succeeded" && action("Resume", () => send("resume"), { "data-key": "pause" }),
      (spec.max_steps ? !isActive(job) : status === "succeeded" && !spec.script) && action("Train longer", extend),
    ],
    hasModel && h("a.button", { href: `#/jobs/${id}/report` }, "Report"),
    hasModel && [h("a.button", { href: `#/try?job=${id}` }, "Try it"), mayChange(job) && serveButton(job)],
    maySubmit(spec) && h("a.button", { href: `#/submit?from=${id}` }, "Run again"),
    mayChange(job) &&
      (hasEnded(job)
        ? deleteButton("job", `jobs/${id}`, "Its weights, curves and logs go with it.", "#/jobs")
        : action("Cancel", cancel, { class: "danger" })),
  );
}

/** Each limit that can end the job, since to raise one alone may add nothing. */
async function askForTotals(spec) {
  const limits = [spec.max_steps && ["max_steps", "Steps in all"], hasEpochLimit(spec) && ["epochs", "Epochs in all"]].filter(Boolean);
  const least = (name) => spec[name] + (limits.length === 1 ? 1 : 0);
  const inputs = limits.map(([name]) => h("input", { name, type: "number", required: true, min: least(name), value: spec[name] * 2 }));
  const question = h("div.stack", limits.map(([, label], index) => h("label.field", h("span", label), inputs[index])));
  const isAgreed = await confirmed("Train for longer", question, "Resume", "primary");
  return isAgreed && Object.fromEntries(inputs.map(({ name, valueAsNumber }) => [name, valueAsNumber]));
}

function notices({ status, status_reason, queue_position, error }) {
  if (error) {
    const rank = error.rank == null ? "" : ` of rank ${error.rank}`;
    const trace = error.traceback && h("details", h("summary", `Traceback${rank}`), h("pre", error.traceback));
    return notice("error", `${error.code}:`, error.message, trace);
  }
  const place = queue_position && `Place ${count(queue_position)} in its owner's queue.`;
  return status_reason && notice(status === "queued" ? "warning" : "info", place, status_reason);
}

function summary(job, last) {
  const { placement, progress, spec } = job;
  const [best, latest, { unit, text, bar }] = [bestOf(job), latestLoss(job), jobProgress(job)];
  const [metric] = Object.entries((best ?? last)?.metrics ?? {});
  const seconds = job.attempts.reduce((sum, run) => sum + secondsBetween(run.started_at, run.finished_at), 0);
  const tokens = progress.tokens_per_second ?? last?.tokens_per_second;
  const speed = tokens ? `${count(tokens)} tokens/s` : last?.samples_per_second > 0 && `${count(last.samples_per_second)} samples/s`;
  return figures(
    [unit, text, bar],
    ["Training loss", measure(latest?.loss), latest?.loss != null && latest.place],
    best && [spec.task === "ranking" ? "Validation loss" : "Best validation loss", measure(best.val_loss), best.place],
    metric && [metric[0], measure(metric[1]), best?.place],
    ["Devices", parallelOf(placement ?? spec.parallel), speed],
    ["Time on devices", duration(job.attempt ? seconds : null), timeLeft(job)],
  );
}

/** A script's source cannot be read as one string of JSON, so it is shown by itself. */
function specCards(spec) {
  const code = spec.script?.code;
  if (!code) return jsonCard("Spec", spec);
  return [textCard("Script", code), jsonCard("Spec", spec, { ...spec, script: { ...spec.script, code: "…" } })];
}

function attemptsCard({ attempts, checkpoint, spec }) {
  const where = ({ placement }) => [
    dotted(parallelOf(placement), placement.backend),
    placement.workers.map(({ name, devices }) => h("small", `${name}: ${devices.join(", ")}`)),
  ];
  const time = (run) => [duration(secondsBetween(run.started_at, run.finished_at)), h("small", when(run.started_at))];
  const columns = [
    ["#", ({ number }) => number, "tight"],
    ["Where", where, "lead"],
    ["Outcome", ({ end_reason }) => badge(end_reason ?? "running")],
    ["Time", time, "number"],
  ];
  // Only a script itself knows what its checkpoint holds.
  const saved = !spec.script && checkpoint?.step > 0 && `The newest checkpoint is of step ${count(checkpoint.step)}.`;
  return card("Attempts", [
    table(columns, attempts.toReversed(), { detailOf: ({ error }) => error?.message }),
    saved && h("footer", h("small", saved)),
  ]);
}

/** What the files of a training job are. Its weights are stored as an attempt ends in order. */
function purposesOf(job) {
  const isCurrent = !isActive(job) && !job.warnings.some(({ code }) => code === "weights_outdated");
  const best = bestOf(job);
  return new Map([
    [WEIGHTS, best ? `Best weights: ${isCurrent ? `${best.place}, ` : ""}the lowest validation loss` : "Last weights, as no validation chose the best"],
    ["last.safetensors", "Last weights"],
    ["model.json", "Model metadata: its inputs and outputs"],
    ["report.json", `How good ${WEIGHTS} is on the validation rows`],
    [ONNX, `The weights of ${WEIGHTS}, as ONNX`],
    ["adapter_model.safetensors", `The LoRA adapter of ${WEIGHTS}, as PEFT loads it`],
    ["adapter_config.json", "The adapter's settings, for PEFT"],
    [MERGED, "The whole model, as from_pretrained loads it"],
  ]);
}

function filesCard(job, { data: artifacts, has_more }, points) {
  const { id, losses, spec } = job;
  const purposes = spec.script ? new Map() : purposesOf(job);
  const has = (wanted) => artifacts.some(({ name }) => name === wanted);
  const artifact = (name, size) => ({
    id: `artifacts/${name}`,
    button: downloadButton(name, `jobs/${id}/artifacts/${encodeURIComponent(name)}`, name),
    purpose: purposes.get(name),
    size,
  });
  const csv = (name, size) => ({ id: name, button: downloadButton(`${name}.csv`, `jobs/${id}/${name}`, `${name}.csv`, { format: "csv" }), size });
  const exports = spec.script || !has(WEIGHTS) ? [] : [spec.model.name === "huggingface" && MERGED, !isLanguageTask(spec.task) && ONNX];
  const shown = artifacts.slice(0, FILES_SHOWN);
  const all = {
    id: "artifacts.zip",
    button: downloadButton("All files", `jobs/${id}/artifacts.zip`, `${id}.zip`),
    purpose: shown.length < artifacts.length && `${has_more ? "over " : ""}${plural(artifacts.length, "file")}, of which ${shown.length} are listed`,
    size: has_more ? "zip" : bytes(artifacts.reduce((sum, { size_bytes }) => sum + size_bytes, 0)),
  };
  const files = [
    spec.script && artifacts.length > 1 && all,
    ...shown.map(({ name, size_bytes }) => artifact(name, bytes(size_bytes))),
    ...exports.map((name) => name && !has(name) && artifact(name, "made on request")),
    losses.length > 0 && csv("metrics", plural(losses.at(-1).epoch, "epoch")),
    points.length > 0 && csv("steps", plural(points.at(-1).step, "step")),
  ].filter(Boolean);
  const columns = [
    ["Name", ({ button, purpose }) => [button, h("small", purpose)]],
    ["Size", ({ size }) => h("span.muted", size), "number"],
  ];
  return card("Downloads", files.length ? table(columns, files) : h("p.muted.padded", "There is nothing to download yet."));
}
