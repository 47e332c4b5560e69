// A chat with a tuned language model, and beside it with the model that it began from.

import { fill, h, patch } from "../dom.js";
import { field } from "../forms/fields.js";
import { card, notice } from "../widgets.js";

const SIDES = [
  { title: "Tuned model", options: {} },
  { title: "Base model", options: { base: true } },
];

/** Each side goes on from its own answers. A model with no template has no chat, only prompts. */
export function chatTrial({ inputs }, predict, showCommand) {
  const isChat = Boolean(inputs.template) && !inputs.whole_texts;
  const system = h("textarea.short", { name: "system" });
  const temperature = h("input", { name: "temperature", type: "number", min: 0, max: 2, step: "any", value: 0, required: true });
  const length = h("input", { name: "max_tokens", type: "number", min: 1, max: 8192, value: 256, required: true });
  const message = h("textarea.short", { name: "message", required: true });
  const send = h("button.primary", "Send");
  const sides = SIDES.map((side) => ({ ...side, turns: [], element: h("div.stack.padded", { role: "log" }) }));
  let isBusy = false;

  const draw = (side, ...more) => {
    const turns = side.turns.map(({ role, content, isCut }) =>
      h("div.turn", { class: role }, h("p", content || h("i.muted", "An empty answer")), isCut && h("small.muted", "It ran out of tokens.")),
    );
    patch(side.element, turns.length || more.length ? [turns, more] : h("p.muted", "Nothing has been said yet."));
  };
  const ask = async (side, content, options) => {
    if (!isChat) side.turns = [];
    side.turns.push({ role: "user", content });
    draw(side, h("p.muted", "Writing…"));
    const lead = system.value ? [{ role: "system", content: system.value }] : [];
    const messages = [...lead, ...side.turns.map(({ role, content }) => ({ role, content }))];
    const body = { inputs: [isChat ? { messages } : content], ...options, ...side.options };
    if (side === sides[0]) showCommand(body);
    try {
      const [answer] = (await predict(body)).data;
      side.turns.push({ role: "assistant", content: answer.prediction, isCut: answer.finish_reason === "length" });
      draw(side);
      return true;
    } catch (error) {
      side.turns.pop();
      draw(side, notice("error", null, error.message));
      return false;
    }
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    const [content, options] = [message.value, { temperature: temperature.valueAsNumber, max_tokens: length.valueAsNumber }];
    message.value = "";
    const answered = await Promise.all(sides.map((side) => ask(side, content, options)));
    if (!answered.some(Boolean)) message.value ||= content;
    isBusy = false;
  };
  const clear = () => {
    if (isBusy) return;
    for (const side of sides) {
      side.turns = [];
      draw(side);
    }
  };
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  const form = h("form.stack.padded", { onsubmit });
  fill(
    form,
    field(isChat ? "Message" : "Prompt", message, "Enter sends it, and Shift with Enter begins a new line."),
    isChat && field("System prompt", system),
    h("div.fields", field("Temperature", temperature), field("Most tokens", length)),
    h("div.actions", send, isChat && h("button", { type: "button", onclick: clear }, "New chat")),
  );
  clear();
  return [h("div.sides", sides.map(({ title, element }) => card(title, element))), card("Ask both", form)];
}
