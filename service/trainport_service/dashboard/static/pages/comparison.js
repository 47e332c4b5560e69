// One job under several parallel settings: did it get faster, and is it the same model?

import { get } from "../api.js";
import { Board } from "../charts/board.js";
import { colorOf } from "../charts/frame.js";
import { fill, h, patch } from "../dom.js";
import { count, measure, nameOf, NOTHING, percent } from "../format.js";
import { fieldsOf, withField } from "../forms/form.js";
import { isSetByVariants } from "../forms/groups.js";
import { isActive } from "../history.js";
import { poll } from "../live.js";
import { learnNames } from "../names.js";
import { badge, card, jsonCard, notice, swatch, table } from "../widgets.js";
import { groupHeader, Histories, memberLink, reasonOf } from "./group.js";

const times = (factor) => (factor == null ? NOTHING : `${factor.toFixed(2)}×`);

const COLUMNS = [
  ["Variant", (variant) => [swatch(variant.color), memberLink(variant, variant.label)], "progress quarter"],
  ["Status", ({ status }) => badge(status)],
  ["Samples/s", (variant) => count(variant.samples_per_second), "number"],
  ["Speed-up", ({ speedup }) => times(speedup), "number"],
  ["Efficiency", ({ efficiency }) => percent(efficiency), "number"],
  ["Time exchanging", ({ exchange_share }) => percent(exchange_share), "number"],
  ["Largest loss gap", ({ max_loss_gap }) => measure(max_loss_gap), "number"],
];

export function comparisonPage(page) {
  const [histories, board] = [new Histories(), new Board(page, { isEven: true })];
  const [top, bottom] = [h("div.stack"), h("div.stack")];
  fill(page.root, top, board.element, bottom);

  const refresh = poll(page, async () => {
    const comparison = await get(`comparisons/${page.id}`, page.signal);
    const variants = comparison.results.map((variant, index) => ({ ...variant, id: index, color: colorOf(index) }));
    await Promise.all([histories.sync(variants, page.signal), learnNames([comparison.job], page.signal)]);
    page.title(nameOf(comparison));
    patch(
      top,
      groupHeader("comparison", comparison, refresh),
      comparison.recommendation && notice("info", null, comparison.recommendation),
      card("Speed", speedBars(variants)),
      card("Variants", table(COLUMNS, variants, { detailOf: reasonOf })),
    );
    // The curves should coincide, so those on top are dashed to let the first show through.
    const runs = variants.map((variant) => {
      const { label, color, id } = variant;
      return { label, color, look: id > 0 && "dashed", epochs: histories.of(variant) };
    });
    board.showRuns(runs, ["loss", "val_loss", "samples_per_second"]);
    patch(bottom, jsonCard("Job", sharedSettings(comparison.job)));
    return [comparison, ...variants].some(isActive) ? 1 : 10;
  });
}

const sharedSettings = (job) =>
  fieldsOf(job).reduce((shared, [path]) => (isSetByVariants(path) ? withField(shared, path, undefined) : shared), job);

function speedBars(variants) {
  const idealOf = ({ samples_per_second, efficiency }) => (efficiency ? samples_per_second / efficiency : 0);
  const most = Math.max(...variants.flatMap((variant) => [variant.samples_per_second ?? 0, idealOf(variant)]));
  if (!most) return h("p.muted.padded", "A variant's speed shows once it has succeeded.");
  const bar = (selector, speed) => speed > 0 && h(selector, { style: `width: ${(speed / most) * 100}%` });
  const rows = variants.map((variant) => [
    h("span", variant.label),
    h("span.track", { style: `color: ${variant.color}` }, bar("span.ideal", idealOf(variant)), bar("span", variant.samples_per_second)),
    h("span.number", h("span.muted.wide", `${count(variant.samples_per_second)} samples/s `), h("b", times(variant.speedup))),
  ]);
  return h("div.bars.padded", rows, h("small.muted", "A dashed outline is perfect scaling from the first variant. Warm-up is left out."));
}
