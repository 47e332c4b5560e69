// Tries a job's or an endpoint's model on one row, one image, a chat or a user.

import { call, get } from "../api.js";
import { curlOf } from "../curl.js";
import { fill, h, patch } from "../dom.js";
import { count, duration, measure, nameOf, percent } from "../format.js";
import { field } from "../forms/fields.js";
import { poll } from "../live.js";
import { card, dotted, figures, heading, jobLink, meter, notice, table, textCard } from "../widgets.js";
import { chatTrial } from "./trial-chat.js";
import { rankingTrial } from "./trial-ranking.js";

const CLASSES_SHOWN = 10;
const MAX_FIELDS = 60;
const MAX_IMAGE_BYTES = 10e6; // In base64 it must fit a body of 16 MiB.
const PREVIEW_PIXELS = 224;

export function trialPage(page) {
  const [name, id] = [page.query.get("endpoint"), page.query.get("job")];
  if (!name && !id) return page.fail({ status: 404, message: "Press Try it on the page of a job or an endpoint." });
  const path = name ? `endpoints/${encodeURIComponent(name)}` : `jobs/${encodeURIComponent(id)}`;

  poll(page, async () => {
    const owner = await get(path, page.signal);
    const jobId = owner.job_id ?? owner.id;
    const metadata = await get(`jobs/${jobId}/artifacts/model.json`, page.signal);
    const title = `Try ${name ?? nameOf(owner)}`;
    const source = name && [h("a", { href: `#/endpoints/${name}` }, "The endpoint"), `, at version ${owner.version}`];
    const command = h("div.stack");
    const route = `${path}/${metadata.task === "ranking" ? "recommend" : "predict"}`;
    const predict = (body) => call("POST", route, { body, signal: page.signal });
    const showCommand = (body) => patch(command, textCard("The same from a shell", curlOf(route, body)));
    const trial = { chat: chatTrial, interactions: rankingTrial }[metadata.inputs.kind] ?? rowTrial;
    page.title(title);
    fill(
      page.root,
      heading(title, dotted(source, jobLink(jobId, name ? "its job" : "The job"), metadata.model.repo ?? metadata.model.name)),
      trial(metadata, predict, showCommand),
      command,
    );
    return null;
  });
}

function rowTrial(metadata, predict, showCommand) {
  const input = inputFor(metadata);
  const answer = h("div.stack", { role: "status" });
  let latest;
  const onsubmit = async (event) => {
    event.preventDefault();
    const [own, began] = [(latest = Symbol()), performance.now()];
    patch(answer, h("p.muted", "Asking the model. The first answer waits for it to load."));
    try {
      const row = await input.read();
      showCommand({ inputs: [input.placeholder ?? row] });
      const reply = await predict({ inputs: [row] });
      if (own === latest) fill(answer, prediction(reply, (performance.now() - began) / 1000));
    } catch (error) {
      if (own === latest) fill(answer, notice("error", null, error.message));
    }
  };
  const form = h("form.stack.padded", { onsubmit }, input.element, h("div.actions", h("button.primary", "Predict")));
  return h("div.columns", card("Input", form), answer);
}

function prediction({ data: [{ prediction, probabilities }], version }, seconds) {
  const isPlain = typeof prediction !== "object";
  const shown = typeof prediction === "number" && !probabilities ? measure(prediction) : String(prediction);
  const classes = Object.entries(probabilities ?? {}).sort(([, one], [, other]) => other - one);
  const columns = [
    ["Class", ([label]) => label, "lead"],
    ["Probability", ([label, share]) => [percent(share), meter(share, `Probability of ${label}`)], "progress"],
  ];
  const more = classes.length > CLASSES_SHOWN && h("footer", h("small", `The likeliest ${CLASSES_SHOWN} of ${count(classes.length)} classes.`));
  return [
    figures(isPlain && ["Prediction", shown], ["Took", duration(seconds), version && `by version ${version}`]),
    !isPlain && textCard("Prediction", JSON.stringify(prediction)),
    classes.length > 0 && card("Classes", [table(columns, classes.slice(0, CLASSES_SHOWN)), more]),
  ];
}

/** `read` gives one of a request's `inputs`. A `placeholder` stands for it in the command. */
function inputFor({ inputs, columns }) {
  if (inputs.kind === "images") return imageInput();
  if (inputs.column) {
    const text = h("textarea", { name: "text", required: true });
    return { element: field(inputs.column, text), read: () => text.value };
  }
  const names = Object.keys(columns);
  if (names.length > MAX_FIELDS) return jsonInput(Object.fromEntries(names.map((name) => [name, null])), "An object by column.");
  if (names.length) return tableInput(columns, inputs);
  const shapes = inputs.shape ? [inputs.shape] : inputs.tensors.map(({ shape }) => shape);
  const isShort = shapes.length === 1 && shapes[0].length === 1 && shapes[0][0] <= MAX_FIELDS;
  return jsonInput(isShort ? Array(shapes[0][0]).fill(0) : undefined, `Numbers in the shape ${shapes.map((shape) => `[${shape.join(", ")}]`).join(", ")}.`);
}

function tableInput(columns, inputs) {
  const known = new Map(inputs.features?.map(({ name, values }) => [name, values]));
  if (inputs.kind === "ratings") known.set(inputs.user_column, inputs.users).set(inputs.item_column, inputs.items);
  const controls = new Map();
  const fields = Object.entries(columns).map(([name, type], index) => {
    const choices = known.get(name)?.filter((value) => value !== null).slice(0, 200);
    const kind = type === "number" ? { type: "number", step: "any" } : { list: choices && `choices-${index}`, autocomplete: "off" };
    controls.set(name, h("input", { name: `column-${index}`, placeholder: type, ...kind }));
    return [field(name, controls.get(name)), choices && h("datalist", { id: `choices-${index}` }, choices.map((value) => h("option", { value })))];
  });
  const cell = ({ value, type, valueAsNumber }) => (value === "" ? null : type === "number" ? valueAsNumber : value);
  return {
    element: [h("div.fields", fields), h("small.muted", "A blank field is a missing value.")],
    read: () => Object.fromEntries([...controls].map(([name, control]) => [name, cell(control)])),
  };
}

function jsonInput(example, hint) {
  const text = h("textarea", { name: "row", required: true, spellcheck: "false" }, JSON.stringify(example));
  const read = () => {
    try {
      return JSON.parse(text.value);
    } catch (error) {
      throw new Error(`The row is not JSON: ${error.message}`);
    }
  };
  return { element: field("One row, as JSON", text, hint), read };
}

function imageInput() {
  // A canvas, since the page's policy lets an image come only from the service.
  const preview = h("canvas.preview", { role: "img", "aria-label": "The chosen image", hidden: true });
  const draw = async () => {
    const image = await createImageBitmap(file.files[0]).catch(() => null); // The service reads more formats.
    preview.hidden = !image;
    if (!image) return;
    const scale = PREVIEW_PIXELS / Math.max(image.width, image.height);
    Object.assign(preview, { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
    preview.getContext("2d").drawImage(image, 0, 0, preview.width, preview.height);
  };
  const file = h("input", { type: "file", name: "image", accept: "image/*", required: true, onchange: draw });
  const read = () =>
    new Promise((resolve, reject) => {
      if (file.files[0].size > MAX_IMAGE_BYTES) throw new Error("This page sends images of up to 10 MB. Use `trainport predict` for a larger one.");
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
      reader.readAsDataURL(file.files[0]);
    });
  return { element: [h("div.drop", field("An image", file)), preview], read, placeholder: "THE IMAGE IN BASE64" };
}
