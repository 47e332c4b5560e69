// Labelled inputs that are named as the API names them, so that a refusal finds its field.

import { h } from "../dom.js";
import { prose } from "../widgets.js";

export function field(label, control, hint) {
  return h("div.field", h("label.field", h("span", label), control), hint && h("small.muted", typeof hint === "string" ? prose(hint) : hint));
}

/** Each option is `[value, label]`, or a value that is its own label. */
export function select(name, options) {
  const option = ([value, label]) => h("option", { value }, label);
  return h("select", { name }, options.map((entry) => option(Array.isArray(entry) ? entry : [entry, entry])));
}

export function clearFaults(form) {
  for (const fault of form.querySelectorAll(".fault")) fault.remove();
  for (const control of form.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}

/** Puts each of a refusal's errors under its field, and returns the messages that have none. */
export function showFaults(form, error) {
  clearFaults(form);
  if (!error.errors?.length) return [error.message];
  const controls = [...form.querySelectorAll("[name]")].filter((control) => !control.closest("[hidden], :disabled"));
  const homeless = [];
  for (const [index, { field: path, message }] of error.errors.entries()) {
    const own = `${path.replace(/^job\./, "").replaceAll("[", ".")}.`;
    const [control] = controls.filter(({ name }) => own.startsWith(`${name}.`)).sort((a, b) => b.name.length - a.name.length);
    if (!control) {
      homeless.push(`${path}: ${message}`);
      continue;
    }
    control.setAttribute("aria-invalid", "true");
    control.setAttribute("aria-describedby", `fault-${index}`);
    const text = own === `${control.name}.` ? message : `${path}: ${message}`;
    control.closest("div.field").append(h("small.fault", { id: `fault-${index}` }, prose(text)));
    control.closest("details")?.setAttribute("open", "");
  }
  form.querySelector("[aria-invalid]")?.focus();
  return homeless;
}
