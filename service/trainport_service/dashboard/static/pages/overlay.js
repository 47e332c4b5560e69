// Several jobs' curves in the same charts, and the settings in which they differ.

import { get } from "../api.js";
import { Board } from "../charts/board.js";
import { colorOf } from "../charts/frame.js";
import { fill, h, patch } from "../dom.js";
import { count, measure, plural, setting, uniqueNames } from "../format.js";
import { bestOf, History, isActive, latestLoss, stampOf, StepHistory } from "../history.js";
import { flatten } from "../json.js";
import { fewAtOnce, poll } from "../live.js";
import { datasetNames, learnNames } from "../names.js";
import { badge, card, empty, heading, jobLink, notice, swatch, table } from "../widgets.js";

export const MAX_OVERLAID = 10; // As many as there are colours.
const MAX_SETTING_LENGTH = 36;

export function overlayPage(page) {
  page.title("Overlay");
  const named = new Set(page.query.get("jobs")?.match(/\w+/g));
  const runs = [...named]
    .slice(0, MAX_OVERLAID)
    .map((id, index) => ({ id, color: colorOf(index), history: new History(id), steps: new StepHistory(id) }));
  const change = h("a.button", { href: `#/jobs?chosen=${runs.map(({ id }) => id)}` }, "Choose jobs");
  if (!runs.length) return fill(page.root, empty("No jobs to overlay", h("p", "Tick some in the list of jobs."), change));
  const [board, top, differences] = [new Board(page), h("div.stack"), h("div.stack")];
  fill(page.root, heading("Overlay", plural(runs.length, "job"), change), top, board.element, differences);

  poll(page, async () => {
    await fewAtOnce(runs.filter(({ isGone }) => !isGone), async (run) => {
      try {
        run.job = await get(`jobs/${run.id}`, page.signal);
        await run.history.sync(stampOf(run.job), page.signal);
        await run.steps.sync(run.job, page.signal);
      } catch (error) {
        if (error.status !== 404) throw error;
        run.isGone = true;
      }
    });
    const found = runs.filter(({ isGone }) => !isGone);
    const names = uniqueNames(found.map(({ job }) => job));
    for (const run of found) run.label = names.get(run.id);
    await learnNames(found.map(({ job }) => job.spec), page.signal);
    const gone = runs.filter(({ isGone }) => isGone).map(({ id }) => notice("warning", null, `There is no job ${id}.`));
    patch(top, gone, card("Jobs", table(COLUMNS, found)));
    board.showRuns(found.map(({ label, color, history, steps }) => ({ label, color, epochs: history.epochs, steps: steps.points })));
    patch(differences, found.length > 1 && differencesCard(found));
    return found.some(({ job }) => isActive(job)) ? 1.5 : 10;
  });
}

const COLUMNS = [
  ["Job", ({ id, label, color }) => [swatch(color), jobLink(id, label)], "lead"],
  ["Status", ({ job }) => badge(job.status)],
  ["Epochs", ({ job }) => count(job.losses.at(-1)?.epoch ?? 0), "number wide"],
  ["Steps", ({ job }) => count(job.progress.step), "number wide"],
  ["Training loss", ({ job }) => measure(latestLoss(job)?.loss), "number"],
  ["Best validation loss", ({ job }) => measure(bestOf(job)?.val_loss), "number wide"],
];

function differencesCard(runs) {
  const specs = runs.map(({ job }) => new Map(flatten(job.spec)));
  const differs = (field) => new Set(specs.map((spec) => JSON.stringify(spec.get(field) ?? null))).size > 1;
  const fields = [...new Set(specs.flatMap((spec) => [...spec.keys()]))].filter((field) => field !== "name" && differs(field));
  if (!fields.length) return card("Differences", h("p.muted.padded", "These jobs have the same settings."));
  const cell = (value) => {
    const text = datasetNames.get(value) ?? setting(value ?? undefined);
    return text.length > MAX_SETTING_LENGTH ? h("span", { title: text }, `${text.slice(0, MAX_SETTING_LENGTH)}…`) : text;
  };
  const columns = runs.map(({ label, color }, index) => [[swatch(color), label], (field) => cell(specs[index].get(field))]);
  return card("Differences", table([["Field", (field) => h("code", field), "tight"], ...columns], fields));
}
