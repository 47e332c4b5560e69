// What a dry run found of a language model's rows: which of their tokens the loss counts.

import { h } from "../dom.js";
import { count, percent } from "../format.js";
import { card, figures } from "../widgets.js";

// One space between two words needs no sign.
const UNSEEN = /([\n\r\t]|(?<!\S) | (?!\S))/;
const SIGNS = { "\n": "↵", "\r": "␍", "\t": "→", " ": "·" };
const FATES = { truncate: "they lose their end", drop: "they are left out" };

/** The signs are drawn by the style sheet, so a copy has the text as the model sees it. */
const withSigns = (text) => text.split(UNSEEN).map((part, index) => (index % 2 ? h("span", { "data-sign": SIGNS[part] }, part) : part));

export function previewCard({ rows, tokens, scored_tokens, longest, max_length, too_long }, spec) {
  const labelOf = (index) =>
    spec.task === "preference" ? `Pair ${(index >> 1) + 1}, ${index % 2 ? "rejected" : "chosen"}` : `Example ${index + 1}`;
  const example = (spans, index) =>
    h(
      "div.field",
      h("small.muted", labelOf(index)),
      h("pre.wrapped.tokens", { tabindex: 0 }, spans.map(({ text, scored }) => h(scored ? "mark" : "span", withSigns(text)))),
    );
  const counts = figures(
    ["Tokens", count(tokens)],
    ["Scored", count(scored_tokens), `${percent(scored_tokens / (tokens || 1))} of them`],
    ["Longest row", count(longest), `tokens, of at most ${count(max_length)}`],
    ["Rows too long", count(too_long), too_long > 0 && FATES[spec.dataset.too_long]],
  );
  const key = h("p.muted", "The loss counts the ", h("mark", "marked"), " tokens.");
  return card("What is scored", h("div.stack.padded", counts, key, rows.map(example)));
}
