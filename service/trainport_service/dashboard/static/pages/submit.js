// Submits a job, a comparison or a sweep, and shows the command that does the same.

import { call, get, list } from "../api.js";
import { curlOf } from "../curl.js";
import { fill, h, patch } from "../dom.js";
import { clearFaults, field, showFaults } from "../fields.js";
import { prettyJson } from "../format.js";
import { poll } from "../live.js";
import { card, copyButton, heading, jsonCard, notice, segments, warnings } from "../widgets.js";
import { JobForm } from "./job_form.js";

const KINDS = new Map([["jobs", "job"], ["comparisons", "comparison"], ["sweeps", "sweep"]]);
const PARAMETERS = '{\n  "optimizer.lr": {"min": 0.0001, "max": 0.1, "log": true},\n  "batch_size": [32, 128]\n}';

export function submitPage(page) {
  page.title("New job");
  poll(page, async () => {
    const source = page.query.get("from")?.match(/^\w+$/);
    const [datasets, models, earlier] = await Promise.all([
      list("datasets", page.signal, { most: 1000 }),
      list("models", page.signal, { by: "name" }),
      source && get(`jobs/${source}`, page.signal),
    ]);
    const ready = datasets.data.filter(({ status }) => status === "ready");
    new Submission(page, new JobForm(ready, models.data, page.query.get("dataset")), earlier?.spec);
    return null;
  });
}

class Submission {
  #json = h("textarea", { rows: 20, spellcheck: "false" });
  #parameters = h("textarea", { name: "parameters", rows: 4, spellcheck: "false" }, PARAMETERS);
  #halving = h("input", { type: "checkbox", checked: true });
  #command = h("pre", { tabindex: 0 });
  #outcome = h("div.stack", { role: "status" });
  #resolved = h("div.stack");
  #isBusy = false;

  /** With a `spec`, it opens as JSON. */
  constructor(page, fields, spec) {
    Object.assign(this, { page, fields, isJson: Boolean(spec) });
    if (spec) this.#json.value = prettyJson(spec);
    [this.top, this.modes, this.buttons] = [h("div"), h("div"), h("div.actions")];
    this.editor = field("The job as JSON", this.#json, ["It takes every field that ", h("a", { href: "docs" }, "the API"), " does."]);
    this.ofSweep = h(
      "div.stack",
      field("Fields to sweep", this.#parameters, "For each, a list of values or a range to draw from."),
      h("label.check", this.#halving, "Stop the poorer trials early"),
    );
    this.ofComparison = h("p.muted", "It runs on one device, and then with DP and with DDP on all the devices of one worker.");
    const onsubmit = (event) => {
      event.preventDefault();
      this.#send(() => this.#submit());
    };
    const parts = [fields.element, this.editor, this.ofSweep, this.ofComparison, this.#outcome, this.buttons];
    // `change` too, which comes after the fields of another dataset are in place.
    const changed = () => this.#changed();
    this.form = h("form.stack.padded", { onsubmit, oninput: changed, onchange: changed }, parts);
    const command = card("From a shell", h("div.padded", this.#command), copyButton("Copy", () => this.#command.textContent));
    fill(page.root, this.top, h("div.columns", card("Settings", this.form, this.modes), h("div.stack", command, this.#resolved)));
    this.#draw();
  }

  get #kind() {
    const kind = this.page.query.get("kind");
    return KINDS.has(kind) ? kind : "jobs";
  }

  get #job() {
    return this.isJson ? parsed(this.#json.value, "The job") : this.fields.spec;
  }

  get #body() {
    if (this.#kind === "jobs") return this.#job;
    if (this.#kind === "comparisons") return { job: this.#job };
    const parameters = parsed(this.#parameters.value, "What to sweep");
    return { job: this.#job, parameters, halving: this.#halving.checked };
  }

  #draw() {
    const setKind = (kind) => {
      this.page.remember("kind", kind === "jobs" ? null : kind);
      this.#draw();
    };
    const setJson = (isJson) => {
      // Edits by hand outlive a look at the form, unless the form is changed.
      const text = prettyJson(this.fields.spec);
      if (isJson && !this.isJson && text !== this.formText) this.#json.value = text;
      if (isJson !== this.isJson) this.formText = text;
      this.isJson = isJson;
      this.#draw();
    };
    patch(this.top, heading(`New ${KINDS.get(this.#kind)}`, null, segments("What to run", [...KINDS], this.#kind, setKind)));
    patch(this.modes, segments("How to write it", [[false, "Form"], [true, "JSON"]], this.isJson, setJson));
    const check = h("button", { type: "button", onclick: () => this.#send(() => this.#check()) }, "Check first");
    patch(this.buttons, h("button.primary", "Submit"), this.#kind === "jobs" && check);
    this.fields.element.hidden = this.isJson;
    this.editor.hidden = !this.isJson;
    this.ofSweep.hidden = this.#kind !== "sweeps";
    this.ofComparison.hidden = this.#kind !== "comparisons";
    this.#clear();
    this.#changed();
  }

  #changed() {
    // Sending the same again, after a reply was lost, must not queue it twice.
    this.idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
    try {
      patch(this.#command, curlOf(this.#kind, this.#body));
    } catch (error) {
      patch(this.#command, `# ${error.message.replaceAll("\n", " ")}`);
    }
  }

  #clear() {
    clearFaults(this.form);
    fill(this.#outcome);
    fill(this.#resolved);
  }

  async #send(work) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    this.#clear();
    try {
      await work();
    } catch (error) {
      fill(this.#outcome, showFaults(this.form, error).map((message) => notice("error", null, message)));
    } finally {
      this.#isBusy = false;
    }
  }

  async #submit() {
    const [kind, headers] = [this.#kind, { "Idempotency-Key": this.idempotencyKey }];
    const { id } = await call("POST", kind, { body: this.#body, headers });
    if (!this.page.signal.aborted) location.hash = `#/${kind}/${id}`;
  }

  async #check() {
    const dryRun = await call("POST", "jobs", { body: this.#job, query: { dry_run: true }, signal: this.page.signal });
    fill(this.#outcome, notice("success", "It can run.", "Nothing was queued."), warnings(dryRun.warnings));
    fill(this.#resolved, jsonCard("With every default filled in", dryRun.spec));
  }
}

function parsed(text, what) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${what} is not valid JSON: ${error.message}`);
  }
}
