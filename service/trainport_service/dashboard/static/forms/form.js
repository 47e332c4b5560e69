// A form that is a view of one JSON object. A control changes its own field and no other, and
// every field that has no control of its own is shown as JSON, so nothing is lost or hidden.

import { h, patch } from "../dom.js";
import { isObject, parseJson, prettyJson } from "../json.js";
import { clearFaults, field, select } from "./fields.js";

const isText = (value) => typeof value === "string";
const isScalar = (value) => isText(value) || typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

// For each kind of control: the values that it can hold, and the ways to its text and back.
const TEXT = { holds: isText, show: String, read: String };
const NUMBER = {
  holds: isScalar,
  show: (value) => (isText(value) ? value : JSON.stringify(value)),
  // What is no number is sent as it is: it may be `all`, and else the service names the fault.
  read: (text) => (Number.isFinite(Number(text)) ? Number(text) : text),
};
const LIST = {
  holds: (value) => Array.isArray(value) && value.every((item) => isText(item) && !item.includes(",") && item === item.trim()),
  show: (value) => value.join(", "),
  read: (text) => text.split(",").map((item) => item.trim()).filter(Boolean),
};
const ANY = { holds: () => true, show: (value) => prettyJson(value), read: parseJson };

/** Each field as `[path, value]`. A path is `[field]` or `[part, field]`. */
export const fieldsOf = (object) =>
  Object.entries(object).flatMap(([part, value]) => {
    const inner = isObject(value) ? Object.entries(value) : [];
    return inner.length ? inner.map(([name, item]) => [[part, name], item]) : [[[part], value]];
  });

/** A copy in which a field has this value, or is gone if that is undefined. So is an emptied part. */
export function withField(object, [name, ...rest], value) {
  const copy = { ...object, [name]: rest.length ? withField(isObject(object[name]) ? object[name] : {}, rest, value) : value };
  if (copy[name] === undefined || (rest.length && !Object.keys(copy[name]).length)) delete copy[name];
  return copy;
}

/** A subclass gives `layout()`, which makes its controls with the methods here. */
export class Form {
  element = h("div.stack");
  value = {};
  // By the names of controls: what has been typed, why that is no value, and what each shows.
  #typed = new Map();
  #faults = new Map();
  #texts = new Map();

  constructor(schema) {
    this.schema = schema;
  }

  load(value) {
    this.value = value;
    this.#typed.clear();
    this.#faults.clear();
    this.draw();
  }

  /** Why a field is left out of what is sent, if it is. It is kept, should it apply again. */
  whyLeftOut() {}

  /** What takes the place of a field, in a word, if anything does. Its control is then off. */
  replacedBy() {}

  /** Each as `[path, reason]`. */
  get leftOut() {
    return fieldsOf(this.value).map(([path]) => [path, this.whyLeftOut(path)]).filter(([, reason]) => reason);
  }

  /** What is sent. Throws, in the shape of a refusal, while a control holds no JSON. */
  get body() {
    const errors = [...this.#faults].filter(([name]) => this.#texts.has(name)).map(([name, message]) => ({ field: name, message }));
    if (errors.length) throw Object.assign(new Error(`${errors[0].field}: ${errors[0].message}`), { errors });
    return this.leftOut.reduce((value, [path]) => withField(value, path, undefined), this.value);
  }

  get(path) {
    if (this.whyLeftOut(path)) return undefined;
    return path.reduce((part, name) => (isObject(part) && Object.hasOwn(part, name) ? part[name] : undefined), this.value);
  }

  set(path, value) {
    this.value = withField(this.value, path, value);
  }

  draw() {
    this.#texts.clear();
    const controls = this.layout();
    const others = fieldsOf(this.value).filter(([path, value]) => this.#lacksControl(path, value));
    const rest = others.map(([path]) => this.#control(path.join("."), path, ANY, area));
    patch(this.element, controls, rest.length > 0 && h("fieldset.others", h("legend", "Other settings, as JSON"), h("div.fields", rest)));
    // `patch` sets attributes, which a control no longer shows once it has been used.
    for (const control of this.element.querySelectorAll("[name]:not([type=checkbox])")) {
      const text = this.#texts.get(control.name);
      if (control.value !== text) control.value = text;
    }
  }

  text(label, name, properties) {
    return this.#control(label, name.split("."), TEXT, (common) => h("input", { ...properties, ...common }));
  }

  code(label, name) {
    return this.#control(label, name.split("."), TEXT, area);
  }

  number(label, name, placeholder = "default") {
    const input = (common) => h("input", { placeholder, inputmode: "decimal", autocomplete: "off", ...common });
    return this.#control(label, name.split("."), NUMBER, input);
  }

  list(label, name, placeholder) {
    return this.#control(label, name.split("."), LIST, (common) => h("input", { placeholder, ...common }));
  }

  json(label, name, hint, placeholder) {
    return this.#control(label, name.split("."), ANY, (common) => area({ placeholder, ...common }), hint);
  }

  /** The options are the schema's unless given. A value that is none of them is shown as it is. */
  choice(label, name, blank = "default", options = this.schema.at(name.split(".")).choices) {
    return this.#control(label, name.split("."), TEXT, ({ placeholder, ...common }, text) => {
      const own = text && !options.includes(text) ? [text] : [];
      return Object.assign(select(name, [["", placeholder ?? blank], ...own, ...options]), common);
    });
  }

  /** A checkbox for a part that may be there with no field set. It is then `bare`. */
  toggle(label, name, bare = {}) {
    const path = name.split(".");
    this.showsField(name, "");
    const oninput = ({ target }) => {
      this.set(path, target.checked ? bare : undefined);
      this.#faults.delete(name);
      for (const key of this.#typed.keys()) if (`${key}.`.startsWith(`${name}.`)) this.#typed.delete(key);
      this.draw();
    };
    const box = h("input", { type: "checkbox", name, checked: Boolean(this.get(path)), disabled: Boolean(this.replacedBy(path)), oninput });
    return h("div.field.toggle", { "data-key": name }, h("label.check", box, label));
  }

  /** For a control that the subclass makes itself. */
  showsField(name, text) {
    this.#texts.set(name, text);
  }

  #lacksControl(path, value) {
    const isShown = this.#texts.has(path.join(".")) || this.covers(path);
    return !isShown && !this.#isUnset(path, value) && !this.whyLeftOut(path);
  }

  /** For a field with a default, null is a choice of its own. */
  #isUnset(path, value) {
    const schema = this.schema.at(path);
    return value === undefined || (value === null && schema.exists && schema.default === null);
  }

  /** Whether a control for a whole part shows this field of it. */
  covers([part]) {
    return this.#texts.has(part);
  }

  #control(label, path, kind, make, hint) {
    const [name, value, replacement] = [path.join("."), this.get(path), this.replacedBy(path)];
    const isBlank = this.#isUnset(path, value);
    if (!isBlank && !kind.holds(value)) return null;
    const text = this.whyLeftOut(path) ? "" : (this.#typed.get(name) ?? (isBlank ? "" : kind.show(value)));
    this.showsField(name, text);
    const oninput = ({ target }) => {
      clearFaults(target.closest("div.field"));
      this.#faults.delete(name);
      const isSelect = target instanceof HTMLSelectElement;
      if (!isSelect) this.#typed.set(name, target.value);
      try {
        this.set(path, target.value.trim() ? kind.read(target.value) : undefined);
      } catch (error) {
        this.#faults.set(name, `This is not valid JSON: ${error.message}`);
      }
      if (isSelect) this.draw();
    };
    const control = make({ name, oninput, ...(replacement && { disabled: true, placeholder: replacement }) }, text);
    const element = field(label, control, hint);
    element.dataset.key = name;
    return element;
  }
}

const area = (properties) => h("textarea.short", { spellcheck: "false", ...properties });
