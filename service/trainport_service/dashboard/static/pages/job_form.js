// The fields that most jobs need. Each is named by its path in the spec; one left blank is not sent.

import { fill, h } from "../dom.js";
import { field, select } from "../fields.js";

const BUILT_IN = ["synthetic", "mnist", "fashion_mnist", "cifar10", "cifar100"];
const DEFAULT = ["", "default"];

export class JobForm {
  #ofDataset = h("div.fields.whole");

  constructor(datasets, models, chosenDataset) {
    Object.assign(this, { datasets, models });
    const uploads = datasets.map(({ id, name }) => [id, name]);
    this.dataset = select("dataset", [...uploads, ...BUILT_IN]);
    this.dataset.value = datasets.some(({ id }) => id === chosenDataset) ? chosenDataset : BUILT_IN[0];
    this.dataset.onchange = () => this.#showDataset();
    const names = models.map(({ name }) => name).filter((name) => !["custom", "huggingface"].includes(name));
    this.model = select("model", [["", "to suit the data"], ...names]);
    this.model.onchange = () => this.#showDefaults();
    const choice = (label, name, options) => field(label, select(name, [DEFAULT, ...options]));
    const main = [
      field("Name", h("input", { name: "name", maxlength: 200, placeholder: "optional" })),
      field("Dataset", this.dataset),
      field("Model", this.model),
      this.#ofDataset,
      number("Epochs", "epochs"),
      number("Batch size", "batch_size"),
      number("Learning rate", "optimizer.lr"),
      choice("Optimizer", "optimizer.name", ["sgd", "adam", "adamw"]),
      choice("Strategy", "parallel.strategy", ["single", "dp", "ddp"]),
      number("Devices", "parallel.devices"),
    ];
    const more = [
      choice("Schedule", "schedule", ["constant", "cosine", "one_cycle", "step"]),
      choice("Precision", "precision", ["fp32", "bf16", "fp16", "auto"]),
      choice("Accelerator", "parallel.accelerator", ["cuda", "cpu"]),
      number("Validation share", "dataset.validation"),
      number("Early stopping: patience", "early_stopping.patience", "off"),
      number("Seed", "seed", "random"),
      number("Priority", "priority", "0"),
      field("Tags", h("input", { name: "tags", placeholder: "a, b" })),
    ];
    this.element = h("div.stack", h("div.fields", main), h("details", h("summary", "More settings"), h("div.fields", more)));
    this.#showDataset();
  }

  get spec() {
    const spec = {};
    for (const { name, value, inputMode } of this.element.querySelectorAll("[name]")) {
      if (!value.trim()) continue;
      const [outer, inner] = name.split(".");
      // What is no number is sent as it is: it may be `all`, and else the service names the fault.
      const parsed = inputMode === "decimal" && Number.isFinite(Number(value)) ? Number(value) : value;
      if (name === "dataset") spec.dataset = { [this.#upload ? "id" : "name"]: value };
      else if (name === "tags") spec.tags = value.split(",").map((tag) => tag.trim()).filter(Boolean);
      else spec[outer] = inner ? { ...spec[outer], [inner]: parsed } : parsed;
    }
    return spec;
  }

  get #upload() {
    return this.datasets.find(({ id }) => id === this.dataset.value);
  }

  #showDataset() {
    const columns = this.#upload?.columns.map(({ name }) => name) ?? [];
    const column = (label, name, blank) => field(label, select(`dataset.${name}`, [["", blank], ...columns]));
    const task = field("Task", select("task", [["", "from the target"], "classification", "regression"]));
    if (columns.length) {
      fill(this.#ofDataset, column("Column to predict", "target", "choose one"), column("Text column", "text", "none"), task);
    } else if (this.dataset.value === "synthetic") {
      const classes = number("Classes", "dataset.classes", "none: regression");
      fill(this.#ofDataset, number("Rows", "dataset.samples"), number("Features", "dataset.features"), classes);
    } else fill(this.#ofDataset, number("Most training rows", "dataset.limit", "all"));
  }

  #showDefaults() {
    const { epochs, batch_size } = this.models.find(({ name }) => name === this.model.value)?.defaults ?? {};
    for (const [name, value] of Object.entries({ epochs, batch_size })) {
      this.element.querySelector(`[name="${name}"]`).placeholder = value ?? "default";
    }
  }
}

function number(label, name, placeholder = "default") {
  return field(label, h("input", { name, placeholder, inputmode: "decimal", autocomplete: "off" }));
}
