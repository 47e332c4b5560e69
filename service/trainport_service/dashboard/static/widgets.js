// The small parts that pages share.

import { call, download } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, count, NOTHING } from "./format.js";
import { prettyJson } from "./json.js";
import { visitSignal } from "./visit.js";

export const badge = (status) => h("span.badge", { class: `is-${status}` }, status.replaceAll("_", " "));

export const when = (time) =>
  h("time", { datetime: time, title: new Date(time).toLocaleString() }, ago(time));

export const jobLink = (id, text) => h("a", { href: `#/jobs/${id}` }, text);

export function groupLink(id) {
  const noun = id.startsWith("cmp_") ? "comparison" : "sweep";
  return h("a", { href: `#/${noun}s/${id}` }, `part of a ${noun}`);
}

/** The parts that there are, with a dot between each two. */
export const dotted = (...parts) => parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);

export const overlayHref = (ids) => `#/overlay?jobs=${ids.join(",")}`;

export const swatch = (color) => h("span.swatch", { style: `color: ${color}` });

export const heading = (title, subtitle, ...actions) =>
  h(
    "div.heading",
    h("div.titles", h("h1", title), subtitle && h("p.muted", subtitle)),
    h("div.actions", actions),
  );

export const card = (title, body, ...tools) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), h("div.actions", tools)), body);

export const empty = (title, ...advice) => h("div.empty", h("h2", title), advice);

/** A message of the service, which puts `backticks` around what a user would type. */
export const prose = (text) => text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

/** `tone` is `info`, `success`, `warning` or `error`. */
export const notice = (tone, title, message, ...more) =>
  h("div.notice", { class: tone }, title && h("strong", title), " ", prose(message), more);

export const warnings = (list) => list.map(({ message }) => notice("warning", null, message));

export const meter = (share, label, tone) =>
  h(
    "span.meter",
    { role: "progressbar", "aria-label": label, "aria-valuenow": Math.round(share * 100), class: tone },
    h("span", { style: `width: ${Math.min(1, share) * 100}%` }),
  );

/** A row of large figures, each `[label, value, note]`. */
export const figures = (...items) =>
  h(
    "dl.figures",
    items
      .filter(Boolean)
      .map(([label, value, note]) => h("div", h("dt", label), h("dd", value, h("small", note)))),
  );

/** Epochs say little of a job that has only one, or that ends at a step. */
export function jobProgress({ progress: { epoch, epochs, step, steps }, status, spec }) {
  const share = steps ? step / steps : epochs ? epoch / epochs : null;
  const [unit, done, all] = (steps && (epochs === 1 || spec.max_steps || spec.script)) || (spec.script && step && !epoch) ? ["Step", step, steps] : ["Epoch", epoch, epochs];
  const text = all ? `${count(done)} / ${count(all)}` : done ? count(done) : NOTHING;
  return { unit, text, bar: share !== null && meter(share, "Progress", `is-${status}`) };
}

/**
 * Each column is `[title, cell(row), classes, sortKey]`: `number` aligns right, and `wide` and
 * `extra` show only where there is room. A row's `detailOf` is a sentence, which gets the whole
 * width below it. `sorting` is `{sort, onSort}`, where a `sort` is a key, with a minus if it falls.
 */
export function table(columns, rows, { isChosen, detailOf, sorting } = {}) {
  const shown = columns.filter(Boolean);
  const head = shown.map(([title, , kind, key]) => (key && sorting ? sortingHead(title, kind, key, sorting) : h("th", { scope: "col", class: kind }, title)));
  const cells = (row) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => {
    const detail = detailOf?.(row);
    return h(
      "tbody",
      { "data-key": row.id, class: isChosen?.(row) && "chosen" },
      h("tr", cells(row)),
      detail && h("tr.detail", h("td", { colspan: shown.length }, h("small", prose(detail)))),
    );
  });
  return h("div.scroll", h("table", h("thead", h("tr", head)), body));
}

function sortingHead(title, kind, key, { sort, onSort }) {
  const direction = sort === key ? "ascending" : sort === `-${key}` && "descending";
  const button = h("button.sort", { type: "button", onclick: () => onSort(sort === key ? `-${key}` : key) }, title);
  return h("th", { scope: "col", class: kind, "aria-sort": direction }, button);
}

const toasts = document.getElementById("toasts");

/** It goes with its page, whose `signal` this is. */
function toast(message, signal) {
  if (signal.aborted) return;
  const note = h("div.notice.error", h("span", prose(message)), h("button.quiet", { onclick: () => note.remove() }, "Dismiss"));
  signal.addEventListener("abort", () => note.remove());
  toasts.replaceChildren(note);
}

/** A button that ignores clicks while its `work` runs, and shows why that failed. */
export function action(label, work, properties) {
  const onclick = async ({ currentTarget: button }) => {
    if (button.isBusy) return;
    button.isBusy = true; // Not `disabled`, which would drop the keyboard's focus.
    const signal = visitSignal();
    toasts.replaceChildren();
    try {
      await work(button, signal);
    } catch (error) {
      toast(error.message, signal);
    } finally {
      button.isBusy = false;
    }
  };
  return h("button", { type: "button", "data-key": label, onclick, ...properties }, label);
}

export function downloadButton(label, path, filename, query) {
  const save = async (button) => {
    const onProgress = (size) => (button.dataset.note = bytes(size));
    button.dataset.note = "…";
    await download(path, filename, { query, onProgress }).finally(() => delete button.dataset.note);
  };
  return action(label, save, { class: "link" });
}

export function copyButton(label, text) {
  const copy = async (button) => {
    // Plain HTTP has no clipboard API, and a team's service often has no more than that.
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else {
      const area = document.body.appendChild(h("textarea.unseen", text()));
      area.select();
      document.execCommand("copy");
      area.remove();
      button.focus();
    }
    button.dataset.note = "✓";
    setTimeout(() => delete button.dataset.note, 1500);
  };
  return action(label, copy, { class: "quiet" });
}

/** It copies all of `text`, though less may be `shown`. */
export const textCard = (title, text, shown = text) =>
  card(title, h("div.padded", h("pre.wrapped", { tabindex: 0 }, shown)), copyButton("Copy", () => text));

export const jsonCard = (title, value, shown = value) => textCard(title, prettyJson(value), prettyJson(shown));

export function deleteButton(noun, path, consequence, hashAfterwards) {
  const remove = async (_, signal) => {
    if (!(await confirmed(`Delete this ${noun} for good?`, consequence, `Delete ${noun}`))) return;
    await call("DELETE", path);
    if (!signal.aborted) location.replace(hashAfterwards);
  };
  return action("Delete", remove, { class: "danger" });
}

/** Resolves to whether the user agreed. Leaving the page is a no. */
export function confirmed(title, body, verb, tone = "danger") {
  const back = h("button", { type: "button", onclick: () => dialog.close() }, "Go back");
  const buttons = h("div.actions", back, h("button", { class: tone, value: "yes" }, verb));
  const form = h("form.stack", { method: "dialog" }, h("h2", title), h("div.muted", body), buttons);
  const dialog = document.body.appendChild(h("dialog", { "aria-label": title }, form));
  const signal = visitSignal();
  signal.addEventListener("abort", () => dialog.close());
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes" && !signal.aborted);
    };
  });
}

/** Buttons of which one is pressed. Each option is `[value, label]`. */
export const segments = (label, options, current, choose) =>
  h(
    "div.segments",
    { role: "group", "aria-label": label },
    options.map(([value, text]) =>
      h("button", { type: "button", "aria-pressed": String(value === current), onclick: () => choose(value) }, text),
    ),
  );
