// What the service understood of one upload.

import { get } from "../api.js";
import { mayChange } from "../caller.js";
import { h, patch } from "../dom.js";
import { bytes, count, nameOf, percent } from "../format.js";
import { poll } from "../live.js";
import { badge, card, deleteButton, dotted, figures, heading, notice, table, warnings, when } from "../widgets.js";

const MAX_SHOWN = 500;
const LAYOUTS = { chat: "conversations", completion: "prompts and their answers", preference: "better and worse answers" };

export function datasetPage(page) {
  poll(page, async () => {
    const dataset = await get(`datasets/${page.id}`, page.signal);
    const { id, status, error, columns, classes } = dataset;
    const name = nameOf(dataset);
    page.title(name);
    patch(
      page.root,
      heading(
        [name, badge(status)],
        dotted(dataset.owner, when(dataset.created_at), h("code", id), dataset.path ?? dataset.url),
        status === "ready" && h("a.button.primary", { href: `#/submit?dataset=${id}` }, "Train on it"),
        mayChange(dataset) && deleteButton("dataset", `datasets/${id}`, "Its jobs keep their models, but can no longer be resumed.", "#/datasets"),
      ),
      status === "processing" && notice("info", null, "It is being read. That goes on if you leave this page."),
      error && notice("error", null, error.message),
      status === "ready" && facts(dataset),
      warnings(dataset.warnings),
      columns.length > 0 && card("Columns", [columnTable(dataset), remainder(columns)]),
      classes && card("Classes", [h("div.padded", tags(classes)), remainder(classes)]),
    );
    return status === "processing" ? 1 : 60;
  });
}

const tags = (values) => values.slice(0, MAX_SHOWN).map((value) => h("span.tag", value));

const remainder = ({ length }) => length > MAX_SHOWN && h("footer", `And ${count(length - MAX_SHOWN)} more.`);

const facts = ({ kind, layout, rows, held_out_rows, columns, classes, image_size, shape, size_bytes, in_place }) =>
  figures(
    ["Kind", kind],
    layout && ["Layout", layout, LAYOUTS[layout]],
    [kind === "images" ? "Images" : "Rows", count(rows), held_out_rows > 0 && `${count(held_out_rows)} held out`],
    columns.length > 0 && ["Columns", count(columns.length)],
    classes && ["Classes", count(classes.length)],
    image_size && ["Median size", image_size.join(" × ")],
    shape && ["Shape of a row", shape.join(" × ")],
    ["Stored", in_place ? "in place" : bytes(size_bytes)],
  );

function columnTable({ columns, rows }) {
  const missingOf = ({ missing }) => (missing ? h("span", { title: `${percent(missing / rows)} of the rows` }, count(missing)) : h("span.muted", "none"));
  const kinds = [
    ["Name", ({ name }) => h("b", name), "lead"],
    ["Read as", ({ type, format, identifier }) => [format ?? type, identifier && h("small", "an id: left out unless named")]],
    ["Missing", missingOf, "number"],
    ["Distinct", ({ distinct }) => count(distinct), "number"],
    ["Values", ({ values }) => tags(values ?? []), "wide indented"],
  ];
  return table(kinds, columns.slice(0, MAX_SHOWN));
}
