// The queue with its reasons, and the jobs that have left it.

import { list } from "../api.js";
import { spark } from "../charts/spark.js";
import { curlOf } from "../curl.js";
import { fill, h, patch } from "../dom.js";
import { count, measure, nameOf, parallelOf, plural, timeLeft, uniqueNameOf, workOf } from "../format.js";
import { select } from "../forms/fields.js";
import { bestOf, isActive, latestLoss } from "../history.js";
import { poll } from "../live.js";
import { datasetNames, learnNames } from "../names.js";
import {
  badge,
  card,
  dotted,
  empty,
  groupLink,
  heading,
  jobLink,
  jobProgress,
  overlayHref,
  segments,
  table,
  when,
} from "../widgets.js";
import { MAX_OVERLAID } from "./overlay.js";

const STATUSES = ["running", "queued", "paused", "succeeded", "failed", "cancelled"];
const SORTS = new Map([
  ["-created_at", "Newest first"],
  ["created_at", "Oldest first"],
  ["name", "Name, A to Z"],
  ["-name", "Name, Z to A"],
  ["loss", "Lowest loss"],
  ["-loss", "Highest loss"],
  ["val_loss", "Lowest validation loss"],
  ["-val_loss", "Highest validation loss"],
  ["queue", "Next in the queue"],
]);
const ROWS = 50;
const MAX_REASON_LENGTH = 400;

export function jobsPage(page) {
  page.title("Jobs");
  const chosen = new Set(page.query.get("chosen")?.split(","));
  const [top, statuses, body] = [h("div"), h("div"), h("div.stack.jobs")];
  const most = (page.memory.most ??= { queue: ROWS, rest: ROWS });
  let lists;

  const filters = () => Object.fromEntries(["status", "q", "owner", "tag"].map((name) => [name, page.query.get(name)]));

  function sort() {
    const usual = filters().status === "queued" ? "queue" : "-created_at";
    return SORTS.has(page.query.get("sort")) ? page.query.get("sort") : usual;
  }

  function filterBy(name, value) {
    page.remember(name, value);
    drawTools();
    refresh();
  }

  function choose(id, isChosen) {
    chosen[isChosen ? "add" : "delete"](id);
    page.remember("chosen", [...chosen].join(","));
    drawTools();
    drawLists();
  }

  function drawTools() {
    const overlay = chosen.size
      ? h("a.button", { href: overlayHref([...chosen]) }, `Overlay ${plural(chosen.size, "job")}`)
      : h("span.muted.wide", "Tick jobs to overlay their curves");
    patch(top, heading("Jobs", null, overlay, h("a.button.primary", { href: "#/submit" }, "New job")));
    const options = [["", "all"], ...STATUSES.map((status) => [status, status])];
    patch(statuses, segments("Status", options, filters().status ?? "", (status) => filterBy("status", status)));
    order.value = sort();
  }

  function listing(title, name, nothing) {
    const { data, has_more } = lists[name];
    const showMore = () => {
      most[name] += ROWS;
      refresh();
    };
    const sorting = name === "rest" && { sort: sort(), onSort: (value) => filterBy("sort", value) };
    const looks = { isChosen: ({ id }) => chosen.has(id), detailOf: reasonOf, sorting };
    return card(title, [
      data.length ? table(columns(chosen, choose), data, looks) : h("p.muted.padded", nothing),
      has_more && h("footer", h("button.link", { onclick: showMore }, "Show more")),
    ]);
  }

  function drawLists() {
    const { queue, rest } = lists;
    if (!queue?.data.length && !rest.data.length) {
      const isFiltered = Object.values(filters()).some(Boolean);
      const all = h("a.button", { href: "#/jobs" }, "Show all jobs");
      return patch(body, isFiltered ? empty("No job matches", all) : welcome());
    }
    patch(
      body,
      queue && listing("Queue", "queue", "Nothing is running or waiting."),
      listing(queue ? "History" : "Matching jobs", "rest", "None has ended yet."),
    );
  }

  const search = (name, label) =>
    h("input", {
      type: "search",
      "aria-label": label,
      placeholder: label,
      maxlength: 200,
      value: page.query.get(name),
      oninput: ({ target }) => filterBy(name, target.value.trim()),
    });
  const order = Object.assign(select("sort", [...SORTS]), { ariaLabel: "Sort", onchange: () => filterBy("sort", order.value) });
  const searches = [search("q", "Search name or id"), search("owner", "Owner"), search("tag", "Tag")];
  fill(page.root, top, h("div.filters", statuses, searches, order), body);
  drawTools();

  const refresh = poll(page, async () => {
    const asked = () => JSON.stringify([filters(), sort()]);
    const before = asked();
    const found = await readLists(filters(), sort(), most, page.signal);
    const jobs = [...(found.queue?.data ?? []), ...found.rest.data];
    await learnNames(jobs.map(({ spec }) => spec), page.signal);
    if (asked() !== before) return 0;
    lists = found;
    drawLists();
    const readsEveryJob = filters().q || /name|loss/.test(sort());
    return readsEveryJob ? 5 : jobs.some(isActive) ? 1.5 : 4;
  });
}

async function readLists(filters, sort, most, signal) {
  const read = (query) => list("jobs", signal, { ...filters, ...query });
  if (filters.status) return { rest: await read({ sort, most: most.rest }) };
  // In the order of a job's life, so that one that moves on meanwhile is not missed.
  const paused = await read({ status: "paused", sort: "created_at", most: most.queue });
  const queued = await read({ status: "queued", sort: "queue", most: most.queue });
  const running = await read({ status: "running", sort: "created_at", most: most.queue });
  const rest = await read({ ended: true, sort, most: most.rest });
  const seen = new Set(rest.data.map(({ id }) => id));
  const queue = [...running.data, ...queued.data, ...paused.data].filter(({ id }) => !seen.has(id) && seen.add(id));
  return { queue: { data: queue, has_more: paused.has_more || queued.has_more || running.has_more }, rest };
}

function columns(chosen, choose) {
  const box = (job) =>
    h("input", {
      type: "checkbox",
      "aria-label": `Overlay ${labelOf(job)}`,
      checked: chosen.has(job.id),
      disabled: !chosen.has(job.id) && chosen.size >= MAX_OVERLAID,
      onchange: ({ target }) => choose(job.id, target.checked),
    });
  const title = (job) => [
    jobLink(job.id, labelOf(job)),
    h("small", dotted(workOf(job.spec, datasetNames), job.group_id && groupLink(job.group_id))),
  ];
  const progress = (job) => {
    const { unit, text, bar } = jobProgress(job);
    return [h("span.muted", `${unit} `), text, bar];
  };
  const loss = (job) => [spark(job.losses.map(({ loss }) => loss)), h("span", measure(latestLoss(job)?.loss))];
  const score = (job) => {
    const best = bestOf(job);
    return [measure(best?.val_loss), best && h("small", `best, ${best.place}`)];
  };
  const place = ({ placement, spec }) => [
    parallelOf(placement ?? spec.parallel),
    h("small", placement?.workers.map(({ name }) => name).join(", ")),
  ];
  return [
    [h("span.unseen", "Overlay"), box, "tight"],
    ["Job", title, "lead", "name"],
    ["Status", (job) => [badge(job.status), h("small", noteOf(job))], "status"],
    ["Progress", progress, "progress wide"],
    ["Loss", loss, "number wide", "loss"],
    ["Validation loss", score, "number score wide", "val_loss"],
    ["Devices", place, "extra"],
    ["Submitted", (job) => [when(job.created_at), h("small", job.owner)], "extra", "created_at"],
  ];
}

const labelOf = (job) => (job.group_id ? uniqueNameOf(job) : nameOf(job));

const noteOf = (job) => (job.queue_position ? `place ${count(job.queue_position)}` : timeLeft(job));

const reasonOf = ({ status_reason, error }) => error?.message.split("\n")[0].slice(0, MAX_REASON_LENGTH) ?? status_reason;

const welcome = () =>
  empty(
    "No jobs yet",
    h("p", "A job needs only a dataset. Start one from the form, or from a shell:"),
    h("pre", curlOf("jobs", { dataset: "synthetic" })),
    h("a.button.primary", { href: "#/submit" }, "Start the first job"),
  );
