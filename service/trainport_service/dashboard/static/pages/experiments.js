// The lists of comparisons and sweeps.

import { list } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { count, measure, nameOf, NOTHING, workOf } from "../format.js";
import { isActive } from "../history.js";
import { poll } from "../live.js";
import { datasetNames, learnNames } from "../names.js";
import { badge, card, heading, prose, table, when } from "../widgets.js";

const ROWS = 25;
const KINDS = {
  comparisons: {
    title: "Comparisons",
    noun: "comparison",
    purpose: "A comparison runs one job on one device, with DP and with DDP. It tells which is fastest, and whether the model is the same.",
    columns: [["Finding", ({ recommendation, status_reason }) => prose(recommendation ?? status_reason ?? NOTHING), "wide"]],
  },
  sweeps: {
    title: "Sweeps",
    noun: "sweep",
    purpose: "A sweep tries many values of a job's fields, and can stop the poorer trials early.",
    columns: [
      ["Trials ended", (sweep) => `${count(sweep.trials_ended)} / ${count(sweep.trial_count)}`, "number wide"],
      ["Best", ({ best, ranked_by: metric }) => [measure(best?.value), h("small", metric)], "number wide"],
    ],
  },
};

export function experimentsPage(page) {
  page.title("Experiments");
  const body = h("div.stack");
  const most = (page.memory.most ??= { comparisons: ROWS, sweeps: ROWS });
  fill(page.root, heading("Experiments"), body);

  function listing(kind, { data, has_more }) {
    const { title, noun, purpose, columns } = KINDS[kind];
    const link = (group) => [h("a", { href: `#/${kind}/${group.id}` }, nameOf(group)), h("small", workOf(group.job, datasetNames))];
    const all = [
      ["Name", link, "lead quarter"],
      ["Status", ({ status }) => badge(status), "progress"],
      ...columns,
      ["Submitted", ({ created_at, owner }) => [when(created_at), h("small", owner)], "number extra"],
    ];
    const showMore = () => {
      most[kind] += ROWS;
      refresh();
    };
    const more = has_more && h("footer", h("button.link", { onclick: showMore }, "Show more"));
    const add = h("a.button.quiet", { href: `#/submit?kind=${kind}` }, `New ${noun}`);
    return card(title, [data.length ? table(all, data) : h("p.muted.padded", `None yet. ${purpose}`), more], add);
  }

  const refresh = poll(page, async () => {
    const kinds = Object.keys(KINDS);
    const lists = await Promise.all(kinds.map((kind) => list(kind, page.signal, { most: most[kind] })));
    const groups = lists.flatMap(({ data }) => data);
    await learnNames(groups.map(({ job }) => job), page.signal);
    patch(body, kinds.map((kind, index) => listing(kind, lists[index])));
    return groups.some(isActive) ? 2 : 10;
  });
}
