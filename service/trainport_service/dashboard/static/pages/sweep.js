// A search over a job's fields: its trials, their curves, and what each field did.

import { get } from "../api.js";
import { Board } from "../charts/board.js";
import { colorOf } from "../charts/frame.js";
import { ScatterChart } from "../charts/scatter.js";
import { fill, h, patch } from "../dom.js";
import { count, measure, nameOf, percent, setting } from "../format.js";
import { isActive } from "../history.js";
import { poll } from "../live.js";
import { learnNames } from "../names.js";
import { badge, card, figures, jsonCard, meter, swatch, table } from "../widgets.js";
import { groupHeader, Histories, memberLink, reasonOf } from "./group.js";

// Only so many trials have their curves fetched and drawn: the best, and those under way.
const MAX_CURVES = 32;

export function sweepPage(page) {
  const [histories, board] = [new Histories(), new Board(page)];
  const [top, bottom, scatterBoard] = [h("div.stack"), h("div.stack"), h("div.board.even")];
  let scatters;
  fill(page.root, top, board.element, scatterBoard, bottom);

  const refresh = poll(page, async () => {
    const sweep = await get(`sweeps/${page.id}`, page.signal);
    const trials = ranked(sweep).map((trial) => ({ ...trial, id: trial.number, ...lookOf(trial, sweep) }));
    const drawn = trials.filter(({ status }, rank) => rank < MAX_CURVES || status === "running");
    await Promise.all([histories.sync(drawn, page.signal), learnNames([sweep.job], page.signal)]);
    page.title(nameOf(sweep));
    patch(top, groupHeader("sweep", sweep, refresh), summary(sweep));
    const runs = drawn.map((trial) => {
      const { label, color, look } = trial;
      return { label, color, look, epochs: histories.of(trial) };
    });
    board.showRuns(runs.reverse(), [...new Set([sweep.ranked_by, "loss"])]);
    if (!scatters) {
      scatters = Object.keys(sweep.parameters).map((name) => new ScatterChart(page, name, sweep.ranked_by));
      fill(scatterBoard, scatters.map(({ element }) => element));
    }
    for (const scatter of scatters) {
      const point = (trial) => ({ ...trial, x: trial.parameters[scatter.parameter], y: trial.value });
      scatter.show(trials.map(point).reverse());
    }
    patch(bottom, trialsCard(sweep, trials), jsonCard("Job", sweep.job));
    return [sweep, ...trials].some(isActive) ? 1.5 : 10;
  });
}

/** The best first. One that failed comes after the others, whatever it reached before. */
function ranked({ trials, goal, best }) {
  const tier = ({ number, status, value }) => (number === best?.number ? 0 : value === null ? 3 : status === "failed" ? 2 : 1);
  const sign = goal === "maximize" ? -1 : 1;
  return trials.toSorted((a, b) => tier(a) - tier(b) || sign * (a.value - b.value));
}

function lookOf({ number, status, job_id }, { best }) {
  const isFaint = ["halved", "cancelled", "failed"].includes(status);
  const isBest = number === best?.number;
  const color = isFaint ? "var(--muted)" : colorOf(isBest ? 1 : 0);
  return { label: `Trial ${number}`, color, look: isFaint ? "faint" : isBest && "bold", href: job_id && `#/jobs/${job_id}` };
}

function summary(sweep) {
  const { best, ranked_by: metric, trials_ended, trial_count, epochs_trained, epochs_in_full, rungs } = sweep;
  const halving = rungs.length > 0 && `halving after epoch${rungs.length > 1 ? "s" : ""} ${rungs.join(", ")}`;
  return figures(
    [`Best ${metric}`, measure(best?.value), best ? memberLink(best, `Trial ${best.number}`) : "once a trial has succeeded"],
    ...Object.entries(best?.parameters ?? {}).map(([name, value]) => [name, setting(value), "of the best trial"]),
    ["Trials ended", `${count(trials_ended)} / ${count(trial_count)}`, meter(trials_ended / trial_count, "Progress", `is-${sweep.status}`)],
    ["Epochs trained", count(epochs_trained), `${percent(epochs_trained / epochs_in_full)} of the full ${count(epochs_in_full)}`],
    ["Search", sweep.search, halving || `${count(sweep.max_parallel)} at a time`],
  );
}

function trialsCard({ parameters, ranked_by: metric, best }, trials) {
  const isBest = ({ number }) => number === best?.number;
  const columns = [
    ["Trial", (trial) => [swatch(trial.color), memberLink(trial, trial.label), isBest(trial) && h("span.muted", " best")], "progress"],
    [metric, ({ value }) => h("b", measure(value)), "number tight"],
    ["Status", ({ status }) => badge(status), "indented"],
    ...Object.keys(parameters).map((name) => [name, (trial) => setting(trial.parameters[name]), "number"]),
    ["Epochs", ({ epochs }) => count(epochs), "number"],
  ];
  return card("Trials", table(columns, trials, { isChosen: isBest, detailOf: reasonOf }));
}
