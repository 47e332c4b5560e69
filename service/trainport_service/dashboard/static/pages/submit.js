// Submits a job, a comparison or a sweep, and shows the command that does the same.

import { call, get, list, lost, request } from "../api.js";
import { curlOf } from "../curl.js";
import { fill, h, patch } from "../dom.js";
import { clearFaults, field, showFaults } from "../forms/fields.js";
import { ComparisonForm, SweepForm } from "../forms/groups.js";
import { JobForm } from "../forms/job.js";
import { Schema } from "../forms/schema.js";
import { hasEpochLimit } from "../history.js";
import { isObject, parseJson, prettyJson } from "../json.js";
import { poll } from "../live.js";
import { card, copyButton, heading, jsonCard, notice, segments, warnings } from "../widgets.js";
import { memoryCard } from "./memory.js";
import { previewCard } from "./preview.js";

const KINDS = new Map([["jobs", "job"], ["comparisons", "comparison"], ["sweeps", "sweep"]]);

export function submitPage(page) {
  page.title("New job");
  poll(page, async () => {
    const { draft } = page.memory;
    const source = page.query.get("from")?.match(/^\w+$/);
    const [schemas, datasets, models, earlier] = await Promise.all([
      Schema.ofBodies([...KINDS.keys()], page.signal),
      list("datasets", page.signal),
      list("models", page.signal, { by: "name" }),
      source && !draft && specToRunAgain(source, page.signal),
    ]);
    const job = new JobForm(schemas.jobs, datasets.data.filter(({ status }) => status === "ready"), models.data);
    const groups = { comparisons: new ComparisonForm(schemas.comparisons), sweeps: new SweepForm(schemas.sweeps) };
    for (const [kind, form] of Object.entries(groups)) form.load(draft?.[kind] ?? form.value);
    job.load(draft?.job ?? (earlier || {}));
    if (!draft && !earlier) job.chooseDataset(page.query.get("dataset") || "synthetic");
    new Submission(page, job, groups, draft ? draft.json : earlier ? prettyJson(earlier) : null);
    return null;
  });
}

/**
 * What was asked for, since the job's own spec has defaults that an edit would make wrong. Its
 * seed makes it the same run, and it may have been given more epochs or steps since.
 */
async function specToRunAgain(id, signal) {
  const [{ spec }, reply] = await Promise.all([get(`jobs/${id}`, signal), request("GET", `jobs/${id}/spec`, { signal })]);
  const asked = parseJson(await reply.text().catch(lost));
  if (spec.script) return asked;
  const { epochs, max_steps, seed } = spec;
  return { ...asked, ...((asked.epochs || hasEpochLimit(spec)) && { epochs }), ...(max_steps && { max_steps }), seed };
}

/** The forms hold the request. The JSON is another way to edit it, and is read into them. */
class Submission {
  #json = h("textarea", { rows: 20, spellcheck: "false", oninput: () => this.#readJson() });
  #jsonFault = null;
  #command = h("pre", { tabindex: 0 });
  #notices = h("div.stack");
  #outcome = h("div.stack", { role: "status" });
  #resolved = h("div.stack");
  #isBusy = false;

  /** It opens as JSON if given the text of that. */
  constructor(page, job, groups, json) {
    Object.assign(this, { page, job, groups, isJson: json !== null });
    [this.top, this.modes, this.buttons] = [h("div"), h("div"), h("div.actions")];
    this.editor = field("The job as JSON", this.#json, ["It takes every field that ", h("a", { href: "docs" }, "the API"), " does."]);
    const onsubmit = (event) => {
      event.preventDefault();
      this.#send(() => this.#submit());
    };
    const forms = Object.values(groups).map(({ element }) => element);
    const parts = [job.element, this.editor, forms, this.#notices, this.#outcome, this.buttons];
    this.form = h("form.stack.padded", { onsubmit, oninput: () => this.#changed() }, parts);
    for (const element of forms) element.addEventListener("input", () => job.draw());
    job.replacedBy = (path) => this.#group?.replacementInJob(path);
    const command = card("From a shell", h("div.padded", this.#command), copyButton("Copy", () => this.#command.textContent));
    fill(page.root, this.top, h("div.columns", card("Settings", this.form, this.modes), h("div.stack", command, this.#resolved)));
    this.#json.value = json ?? "";
    this.#draw();
  }

  get #kind() {
    const kind = this.page.query.get("kind");
    return KINDS.has(kind) ? kind : "jobs";
  }

  get #group() {
    return this.groups[this.#kind];
  }

  get #body() {
    if (this.#jsonFault) throw this.#jsonFault;
    return this.#group ? { job: this.job.body, ...this.#group.body } : this.job.body;
  }

  /** A whole comparison or sweep may be pasted, or its own fields be written among the job's. */
  #readJson() {
    this.#jsonFault = null;
    let written;
    try {
      written = parseJson(this.#json.value);
      if (!isObject(written)) throw new Error('It must be an object, such as {"dataset": "synthetic"}.');
    } catch (error) {
      this.#jsonFault = new Error(`The job is not valid JSON: ${error.message}`);
      return;
    }
    const group = this.#group;
    if (group && isObject(written.job)) {
      const { job, ...options } = written;
      group.load(options);
      return this.job.load(job);
    }
    const isOption = ([name]) => name !== "job" && group?.schema.at([name]).exists;
    const options = Object.entries(written).filter(isOption);
    if (options.length) group.load({ ...group.value, ...Object.fromEntries(options) });
    this.job.load(Object.fromEntries(Object.entries(written).filter((entry) => !isOption(entry))));
  }

  #setJson(isJson) {
    if (isJson === this.isJson) return;
    try {
      this.#body; // What cannot be read would be lost in the other view.
    } catch (error) {
      return this.#showFaults(error);
    }
    if (isJson) this.#json.value = prettyJson(this.job.spec);
    this.isJson = isJson;
    this.#draw();
  }

  #draw() {
    const setKind = (kind) => {
      this.page.remember("kind", kind === "jobs" ? null : kind);
      this.#draw();
    };
    const title = `New ${KINDS.get(this.#kind)}`;
    this.page.title(title);
    patch(this.top, heading(title, null, segments("What to run", [...KINDS], this.#kind, setKind)));
    patch(this.modes, segments("How to write it", [[false, "Form"], [true, "JSON"]], this.isJson, (isJson) => this.#setJson(isJson)));
    const check = h("button", { type: "button", onclick: () => this.#send(() => this.#check()) }, "Check first");
    patch(this.buttons, h("button.primary", "Submit"), !this.#group && check);
    if (this.isJson) this.#readJson();
    this.job.draw();
    this.job.element.hidden = this.isJson;
    this.editor.hidden = !this.isJson;
    for (const form of Object.values(this.groups)) form.element.hidden = form !== this.#group;
    clearFaults(this.form);
    this.#changed();
  }

  #changed() {
    // Sending the same again, after a reply was lost, must not queue it twice.
    this.idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
    const { comparisons, sweeps } = this.groups;
    const json = this.isJson ? this.#json.value : null;
    this.page.memory.draft = { job: this.job.spec, comparisons: comparisons.value, sweeps: sweeps.value, json };
    this.#clearOutcome();
    patch(this.#notices, this.job.notices);
    try {
      patch(this.#command, curlOf(this.#kind, this.#body));
    } catch (error) {
      patch(this.#command, `# ${error.message.replaceAll("\n", " ")}`);
    }
  }

  #clearOutcome() {
    this.checking?.abort();
    fill(this.#outcome);
    fill(this.#resolved);
  }

  #showFaults(error) {
    fill(this.#outcome, showFaults(this.form, error).map((message) => notice("error", null, message)));
  }

  async #send(work) {
    if (this.#isBusy) return;
    this.#clearOutcome();
    clearFaults(this.form);
    try {
      await work();
    } catch (error) {
      if (error.name !== "AbortError") this.#showFaults(error);
    }
  }

  async #submit() {
    const [kind, body, headers] = [this.#kind, this.#body, { "Idempotency-Key": this.idempotencyKey }];
    this.#isBusy = true;
    const { id } = await call("POST", kind, { body, headers }).finally(() => (this.#isBusy = false));
    if (!this.page.signal.aborted) location.hash = `#/${kind}/${id}`;
  }

  /** An edit calls it off, so that an answer is always about what the form holds. */
  async #check() {
    const body = this.#body;
    this.checking = new AbortController();
    const signal = AbortSignal.any([this.checking.signal, this.page.signal]);
    fill(this.#outcome, h("small.muted", "Checking…"));
    const dryRun = await call("POST", "jobs", { body, query: { dry_run: true }, signal });
    const { memory, preview, spec } = dryRun;
    fill(this.#outcome, findingOf(dryRun), warnings(dryRun.warnings));
    fill(this.#resolved, memory && memoryCard(memory), preview && previewCard(preview, spec), jsonCard("With every default filled in", spec));
  }
}

function findingOf({ memory, status_reason }) {
  if (memory?.fits === false) return notice("warning", "It is valid, but is unlikely to fit in memory.", "Nothing was queued.");
  if (status_reason) return notice("warning", "It is valid, but would wait.", `${status_reason} Nothing was queued.`);
  return notice("success", "It can run.", "Nothing was queued.");
}
