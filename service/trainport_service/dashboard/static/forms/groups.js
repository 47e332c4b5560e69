// What a comparison or a sweep asks for beside its job.

import { h } from "../dom.js";
import { isObject } from "../json.js";
import { Form } from "./form.js";
import { COMPARED } from "./job.js";

// The job needs these even when they are swept: to be valid, and to draw the trials.
const NEEDED = ["dataset.name", "dataset.id", "model.name", "seed"];

export const isSetByVariants = ([part, name]) => part === "parallel" && !["accelerator", "workers"].includes(name);

export class ComparisonForm extends Form {
  replacementInJob(path) {
    return isSetByVariants(path) && COMPARED;
  }

  layout() {
    const hint = "The settings of `parallel` to compare. By default one device, and then DP and DDP on all the devices of one worker.";
    return this.json("Variants", "variants", hint, '["single", {"strategy": "ddp", "devices": 2}]');
  }
}

export class SweepForm extends Form {
  value = {
    parameters: { "optimizer.lr": { min: 0.0001, max: 0.1, log: true }, batch_size: [32, 128] },
    halving: {},
  };

  set(path, value) {
    super.set(path, value);
    if (path[0] === "halving" && path[1]) this.value.halving ??= {}; // Only its checkbox turns it off.
  }

  replacementInJob(path) {
    const [name, swept] = [path.join("."), isObject(this.value.parameters) ? Object.keys(this.value.parameters) : []];
    const isReplaced = swept.includes(name) || (swept.includes(path[0]) && path[0] !== "dataset");
    return isReplaced && !(NEEDED.includes(name) && swept.includes(name)) && "swept";
  }

  layout() {
    return [
      this.json("Fields to sweep", "parameters", "For each, a list of values or a range to draw from."),
      h(
        "div.fields",
        this.choice("Metric", "metric", "the task's own"),
        this.number("Trials", "trials", "the grid, or 16"),
        this.number("Trials at a time", "max_parallel", this.schema.at(["max_parallel"]).default),
      ),
      this.toggle("Stop the poorer trials early", "halving"),
      Boolean(this.value.halving) &&
        h(
          "div.fields",
          this.number("Minimum epochs", "halving.min_epochs"),
          this.number("Halving factor", "halving.factor", this.schema.at(["halving", "factor"]).default),
        ),
    ];
  }
}
