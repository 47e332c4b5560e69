// Asks a ranking model for a user's items, or for those like an item.

import { fill, h, patch } from "../dom.js";
import { measure } from "../format.js";
import { field } from "../forms/fields.js";
import { card, notice, table } from "../widgets.js";

const IDS_OFFERED = 200;

export function rankingTrial({ inputs }, recommend, showCommand) {
  const choices = h("datalist", { id: "known-ids" });
  const id = h("input", { name: "id", required: true, list: choices.id, autocomplete: "off" });
  const k = h("input", { name: "k", type: "number", required: true, min: 1, max: 1000, value: 10 });
  const seen = h("select", { name: "seen" }, h("option", { value: "" }, "leave out"), h("option", { value: "include" }, "include"));
  const offer = () => {
    fill(choices, inputs[role.value].slice(0, IDS_OFFERED).map((value) => h("option", { value })));
    id.placeholder = role.value === "users" ? inputs.user_column : inputs.item_column;
    seen.disabled = role.value === "items";
  };
  const role = h("select", { name: "role", onchange: offer }, h("option", { value: "users" }, "items for a user"), h("option", { value: "items" }, "items like an item"));
  offer();

  const answer = h("div.stack", { role: "status" });
  let latest;
  const onsubmit = async (event) => {
    event.preventDefault();
    const own = (latest = Symbol());
    const body = { [role.value]: [id.value], k: k.valueAsNumber, ...(seen.value && !seen.disabled && { exclude_seen: false }) };
    patch(answer, h("p.muted", "Asking the model. The first answer waits for it to load."));
    showCommand(body);
    try {
      const { data } = await recommend(body);
      if (own === latest) fill(answer, listed(data[0]));
    } catch (error) {
      if (own === latest) fill(answer, notice("error", null, error.message));
    }
  };
  const fields = h("div.fields", field("Find", role), field("Id", id), field("How many", k), field("Seen items", seen), choices);
  return h("div.columns", card("Input", h("form.stack.padded", { onsubmit }, fields, h("div.actions", h("button.primary", "Recommend")))), answer);
}

function listed({ popular, items }) {
  if (!items.length) return h("p.muted", "No item is left to recommend.");
  const columns = [
    ["Item", ({ item }) => String(item), "lead"],
    [popular ? "Share of users" : "Score", ({ score }) => measure(score), "number"],
  ];
  return [popular && notice("warning", null, "Nothing was learnt of this id, so these are the most popular items."), card(popular ? "Popular items" : "Recommended", table(columns, items))];
}
