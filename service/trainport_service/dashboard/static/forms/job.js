// A job's spec as a form, with controls for the fields that most jobs need.

import { caller } from "../caller.js";
import { h } from "../dom.js";
import { isLanguageTask, plural, uniqueNames } from "../format.js";
import { isObject } from "../json.js";
import { notice } from "../widgets.js";
import { field, select } from "./fields.js";
import { Form, withField } from "./form.js";

const IMAGE_SETS = ["mnist", "fashion_mnist", "cifar10", "cifar100"];
const NAMED_PARTS = ["dataset", "model", "loss", "optimizer", "schedule"];
const TABLE_COLUMNS = ["target", "user", "item", "features", "exclude"];
const LANGUAGE_COLUMNS = ["prompt", "completion", "chosen", "rejected"];
const EXAMPLE_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TARGET_NAME = /^(target|label|class|y|outcome)s?$/i;

export class JobForm extends Form {
  /** Set by a comparison or a sweep: the word for what it puts in a field's place. */
  replacedBy = () => undefined;
  /** The parts that were given another name here. Options for the earlier one may be left over. */
  #renamed = new Set();

  constructor(schema, datasets, models) {
    super(schema);
    Object.assign(this, { datasets, models });
  }

  load(spec) {
    this.#renamed.clear();
    super.load(Object.fromEntries(Object.entries(spec).map(([name, part]) => [name, expanded(name, part)])));
  }

  set(path, value) {
    if (path[1] === "name") this.#renamed.add(path[0]);
    if (path[0] === "task" && value === "ranking") super.set(["dataset", "target"], undefined); // It was only a guess.
    if (path[0] === "task") this.#renamed.add("dataset"); // The task decides which of its options apply.
    super.set(path, value);
    if (path[1] === "lora" && path[2]) super.set(["model", "lora"], this.value.model?.lora ?? true); // Only its checkbox turns it off.
  }

  /** `source` is an upload's id or a built-in set's name. */
  chooseDataset(source) {
    const isUpload = source.startsWith("ds_");
    this.set(["dataset", "id"], isUpload ? source : undefined);
    this.set(["dataset", "name"], (!isUpload && source) || undefined);
    if (this.#columns.length && !this.#upload.classes && !this.value.script) this.#suggest();
    this.draw();
  }

  whyLeftOut(path) {
    const replacement = this.replacedBy(path);
    if (replacement) return `it is ${replacement}`;
    return this.#isLeftOver(path) && `it does not apply to this ${path[0]}`;
  }

  /** The spec for any kind of request, so with the fields that a comparison or a sweep replaces. */
  get spec() {
    const leftOver = this.leftOut.filter(([path]) => this.#isLeftOver(path));
    return leftOver.reduce((spec, [path]) => withField(spec, path, undefined), this.value);
  }

  /** The control of the dataset has its part's name, so that refusals find it, but shows no option. */
  covers(path) {
    return path[0] !== "dataset" && super.covers(path);
  }

  layout() {
    const trains = !this.value.script;
    // A language model's defaults depend on its task, and the catalogue has a classifier's.
    const { epochs, batch_size } = (!this.#isLanguage && !this.#isRanking && this.#model?.defaults) || {};
    const models = this.models.map(({ name }) => name).filter((name) => name !== "custom");
    const losses = this.schema.at(["loss", "name"]).choices.filter((name) => name !== "custom");
    const isCompared = this.replacedBy(["parallel", "strategy"]) === COMPARED;
    const quota = caller.max_devices;
    const main = [
      this.text("Name", "name", { maxlength: 200, placeholder: "optional" }),
      this.#datasetChoice(),
      trains && [
        this.choice("Model", "model.name", "to suit the data", models),
        "repo" in (this.#model?.options ?? {}) && h("div.fields.whole", { "data-key": "hub" }, this.#hubOptions()),
        "freeze" in (this.#model?.options ?? {}) && !this.#isLanguage && this.toggle("Train only the head", "model.freeze", true),
        h("div.fields.whole", { "data-key": "data" }, this.#datasetOptions()),
        this.number("Epochs", "epochs", epochs),
        this.number("Most steps", "max_steps", "no limit"),
        this.number("Batch size", "batch_size", batch_size),
        this.number("Learning rate", "optimizer.lr"),
        this.choice("Optimizer", "optimizer.name"),
      ],
      !isCompared && [this.choice("Strategy", "parallel.strategy"), this.number("Devices", "parallel.devices", quota ? `at most ${quota}` : undefined)],
    ];
    const more = [
      trains && [
        this.choice("Loss", "loss.name", "to suit the task", losses),
        this.choice("Schedule", "schedule.name"),
        this.choice("Precision", "precision"),
        this.number("Validation share", "dataset.validation"),
        this.number("Steps between validations", "validate_every_steps", "an epoch"),
        this.number("Early stopping: patience", "early_stopping.patience", this.value.early_stopping ? "default" : "off"),
        this.number("Seed", "seed", "random"),
      ],
      this.choice("Accelerator", "parallel.accelerator"),
      this.number("Priority", "priority", "0"),
      this.list("Tags", "tags", "a, b"),
    ].flat();
    const setCount = more.filter((each) => each && this.get(each.dataset.key.split(".")) != null).length;
    return [
      h("div.fields", main),
      this.value.script?.code !== undefined && this.code("Script", "script.code"),
      !trains && h("div.fields", { "data-key": "script-files" }, this.#scriptFiles()),
      h("details", h("summary", "More settings", setCount > 0 && ` (${setCount} set)`), h("div.fields", more)),
    ];
  }

  /** Said beside the form and beside the JSON alike. */
  get notices() {
    const id = this.value.dataset?.id;
    const hasHidden = Object.values(this.value.script?.env ?? {}).includes("[hidden]");
    const leftOut = this.leftOut.map(([path, reason]) => `\`${path.join(".")}\`, as ${reason}`);
    return [
      id && !this.#upload && notice("warning", null, `The dataset \`${id}\` has been deleted, or is not ready. Choose another.`),
      hasHidden && notice("info", null, "A `[hidden]` value of `script.env` is copied from the earlier job if that is yours. If not, write it in."),
      leftOut.length > 0 && notice("info", "Left out:", `${leftOut.join("; ")}.`),
    ];
  }

  get #upload() {
    return this.datasets.find(({ id }) => id === this.value.dataset?.id);
  }

  get #columns() {
    return this.#upload?.columns ?? [];
  }

  get #model() {
    return this.models.find(({ name }) => name === this.value.model?.name);
  }

  /** As the service decides it. */
  get #isLanguage() {
    if (!this.#columns.length || this.#upload.kind === "images") return false;
    if (this.value.task) return isLanguageTask(this.value.task);
    const isTexts = this.#columns.length === 1 && this.#columns[0].name === "text";
    if (LANGUAGE_COLUMNS.some((role) => this.get(["dataset", role]))) return true;
    return !this.get(["dataset", "target"]) && Boolean(this.#upload.layout || isTexts);
  }

  get #isRanking() {
    const { task } = this.value;
    return task ? task === "ranking" : Boolean(this.get(["dataset", "user"])) && !this.get(["dataset", "target"]);
  }

  /** Fills in what a job on this table cannot do without. */
  #suggest() {
    if (!this.#isLanguage) {
      if (!this.#isRanking && !this.get(["dataset", "target"])) this.set(["dataset", "target"], likelyTarget(this.#columns));
    } else if (!this.value.model && !this.value.init_from) {
      this.set(["model"], { name: "huggingface", repo: EXAMPLE_REPO, lora: true });
    }
  }

  #scriptFiles() {
    const sources = "By their paths in the project: the id of a file, a dataset or a job, or a path under the data root.";
    return [
      this.text("Folder to run in", "script.workdir", { maxlength: 200, placeholder: "the project's root" }),
      this.list("Files to keep", "script.keep", "all that it writes"),
      this.json("Inputs", "script.inputs", sources, '{"data": "file_…", "model.pt": "job_…/model.pt"}'),
    ];
  }

  #hubOptions() {
    if (!("lora" in this.#model.options)) return this.text("Repository", "model.repo", { placeholder: "timm/resnet18.a1_in1k" });
    const lora = this.get(["model", "lora"]) ?? false;
    // An adapter with more settings than these controls have is shown as JSON.
    const isPlain = typeof lora === "boolean" || (isObject(lora) && Object.keys(lora).every((name) => name === "rank" && typeof lora.rank !== "object"));
    return [
      this.text("Repository", "model.repo", { placeholder: this.#isLanguage ? EXAMPLE_REPO : "owner/name" }),
      isPlain && [
        this.toggle("Train a LoRA adapter", "model.lora", true),
        lora && this.number("LoRA rank", "model.lora.rank", this.schema.at(["model", "lora", "rank"]).default),
      ],
      this.choice("Quantisation", "model.quantize", "none"),
    ];
  }

  #languageOptions(columns) {
    const { layout } = this.#upload;
    const role = (label, name) => this.choice(label, `dataset.${name}`, layout ? "from the layout" : "none", columns);
    const hasPairs = this.get(["dataset", "chosen"]) || (layout === "preference" && !this.get(["dataset", "completion"]));
    const isPreference = this.value.task ? this.value.task === "preference" : hasPairs;
    return [
      this.choice("Task", "task", isPreference ? "default: preference" : "default: generation"),
      isPreference
        ? [role("Prompt column", "prompt"), role("Chosen column", "chosen"), role("Rejected column", "rejected")]
        : [role("Chat or text column", "text"), role("Prompt column", "prompt"), role("Completion column", "completion")],
      this.number("Most tokens in a row", "dataset.max_length"),
      this.choice("A longer row", "dataset.too_long", "default: truncate"),
    ];
  }

  #imageOptions(columns) {
    return [
      columns.length > 0 && [
        this.choice("Column to predict", "dataset.target", this.#upload.classes ? "none: the folders" : "choose one", columns),
        this.choice("Task", "task", "from the target"),
      ],
      this.choice("Images that are not square", "dataset.fit", "default: crop"),
      this.number("Most training rows", "dataset.limit", "all"),
    ];
  }

  #datasetChoice() {
    const key = this.value.dataset?.id ? "id" : "name";
    const given = this.value.dataset?.[key];
    const source = typeof given === "string" ? given : "";
    const names = uniqueNames(this.datasets);
    const labelOf = ({ id, name, rows }) => (names.get(id) === name ? name : `${names.get(id)} (${plural(rows, "row")})`);
    const builtIn = this.value.script ? IMAGE_SETS : ["synthetic", ...IMAGE_SETS];
    const options = [...this.datasets.map((each) => [each.id, labelOf(each)]), ...builtIn.map((name) => [name, name])];
    if (this.value.script) options.unshift(["", "none"]);
    if (!options.some(([value]) => value === source)) {
      options.unshift([source, key === "id" ? `deleted: ${source}` : source || "choose one"]);
    }
    this.showsField("dataset", source);
    if (source) this.showsField(`dataset.${key}`, source);
    const control = select("dataset", options);
    control.oninput = ({ target }) => this.chooseDataset(target.value);
    return field("Dataset", control);
  }

  #datasetOptions() {
    const columns = this.#columns.map(({ name }) => name);
    if (this.#isLanguage) return this.#languageOptions(columns);
    if (this.#upload?.kind === "images") return this.#imageOptions(columns);
    if (columns.length && this.#isRanking) {
      return [
        this.choice("User column", "dataset.user", "choose one", columns),
        this.choice("Item column", "dataset.item", "choose one", columns),
        this.choice("Strength", "dataset.target", "none: all rows alike", columns),
        this.choice("Task", "task", "from the target"),
      ];
    }
    if (columns.length) {
      return [
        this.choice("Column to predict", "dataset.target", "choose one", columns),
        this.choice("Text column", "dataset.text", "none", columns),
        this.choice("Task", "task", "from the target"),
        this.choice("Validate on the latest", "dataset.split_by.time", "no: on random rows", columns),
        this.choice("Keep together", "dataset.split_by.group", "no groups", columns),
      ];
    }
    if (this.value.dataset?.name !== "synthetic") return this.number("Most training rows", "dataset.limit", "all");
    return [
      this.number("Rows", "dataset.samples"),
      this.number("Features", "dataset.features"),
      this.number("Classes", "dataset.classes", "none: regression"),
    ];
  }

  #isLeftOver([part, option]) {
    const value = this.value[part]?.[option];
    if (!this.#renamed.has(part) || value === undefined || option === "name") return false;
    if (part === "dataset") return !this.#suitsDataset(option, value);
    if (part === "model") return !(option in (this.#model?.options ?? {}));
    const own = part === "optimizer" ? this.#model?.defaults.optimizer.name : this.schema.at([part, "name"]).default;
    const [name, takenBy] = [this.value[part].name ?? own, this.schema.at([part, option]).takenBy];
    return Boolean(takenBy) && (name ? !takenBy.includes(name) : takenBy.includes("custom"));
  }

  #suitsDataset(option, value) {
    const [upload, { name }] = [this.#upload, this.value.dataset];
    const isImageSet = IMAGE_SETS.includes(name);
    if (option === "validation" && value === "held_out") return isImageSet || upload?.held_out_rows > 0;
    if (option === "validation" && typeof value === "string") return Boolean(upload);
    if (option === "features" && !Array.isArray(value)) return name === "synthetic";
    const { task } = this.value;
    const hasColumns = [value].flat().every((wanted) => this.#columns.some((column) => column.name === wanted));
    if (option === "fit") return upload?.kind === "images";
    if (upload?.kind === "images" && option !== "target" && ["text", ...TABLE_COLUMNS, ...LANGUAGE_COLUMNS].includes(option)) return false;
    if (option === "text") return hasColumns;
    if (option === "split_by") return this.#columns.some(({ name }) => name === (value?.time ?? value?.group));
    if (option === "label_separator") return this.#columns.length > 0 && (!task || task === "multilabel");
    if (TABLE_COLUMNS.includes(option)) return hasColumns && !isLanguageTask(task);
    if (LANGUAGE_COLUMNS.includes(option)) return hasColumns && (!task || isLanguageTask(task));
    if (option === "max_length" || option === "too_long") return this.#isLanguage;
    if (option === "image_size" || option === "augment") return isImageSet || upload?.kind === "images";
    if (option === "scale_target") return upload?.kind === "arrays" || this.#columns.length > 0;
    return this.schema.at(["dataset", option]).takenBy?.includes(name) ?? true;
  }
}

export const COMPARED = "set by each variant";

/** A part in full, as the service reads its short forms. */
function expanded(name, part) {
  if (name === "parallel" && typeof part === "string") return { strategy: part };
  if (!NAMED_PARTS.includes(name)) return part;
  if (typeof part === "string") return { [name === "dataset" && part.startsWith("ds_") ? "id" : "name"]: part };
  const isCustom = isObject(part) && !part.name && !part.id && (part.code || part.bundle || part.class);
  return isCustom ? { ...part, name: "custom" } : part;
}

/** The column that is named like a target, or else the last that could be one. */
function likelyTarget(columns) {
  const possible = columns.filter(({ type, identifier, distinct }) => ["number", "category"].includes(type) && !identifier && distinct > 1);
  return (possible.find(({ name }) => TARGET_NAME.test(name)) ?? possible.at(-1))?.name;
}
